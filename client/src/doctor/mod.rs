//! Checking a pool and its hosts.

mod jobs;
mod pool;

use crate::backend::{Feature, Finding, Findings};
use crate::client::Client;
use crate::failure::Result;

impl Client {
    /// With `runs_jobs`, a real CUDA job is also run on each free card, and cancelled.
    pub fn diagnose(&self, runs_jobs: bool) -> Result<Vec<Finding>> {
        if runs_jobs {
            self.backend.require(Feature::TestJobs)?;
        }
        let mut findings = Findings::default();
        findings.of_pool(&self.pool, &self.backend.summary());
        self.backend.diagnose(&mut findings)?;
        for host in self.pool.settings.hosts.iter().filter(|host| runs_jobs && host.enabled) {
            jobs::check(self, host, &mut findings)?;
        }
        Ok(findings.all)
    }
}

//! Telling hosts of cancels, so that their supervisors need not first notice the `cancel` files.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use gpudibs_jobs::{AttemptId, Run, Tickets};
use gpudibs_pool::OrLog;
use gpudibs_protocol::{Settled, shell_lines};

use super::drivers::{Drivers, take_answers};
use super::ssh::Pending;
use crate::backend::Canceller;
use crate::context::Context;
use crate::failure::{Failure, Result};
use crate::job::Job;
use crate::{background, reasons};

/// How often the jobs' ends are fetched from their hosts while a cancel waits.
const FETCH_INTERVAL: Duration = Duration::from_secs(2);

pub struct HostCanceller<'a> {
    context: &'a Context,
    drivers: Drivers,
    cancels: Vec<(String, Pending<()>)>,
    fetches: Vec<(String, Pending<Settled>)>,
    fetched_at: Instant,
    /// The last error of each host.
    errors: BTreeMap<String, String>,
}

impl<'a> HostCanceller<'a> {
    pub fn new(context: &'a Context) -> Result<HostCanceller<'a>> {
        let (cancels, fetches, errors) = Default::default();
        Ok(HostCanceller {
            context,
            drivers: Drivers::new(context)?,
            cancels,
            fetches,
            fetched_at: Instant::now(),
            errors,
        })
    }
}

impl Canceller for HostCanceller<'_> {
    fn notify(&mut self, _jobs: &[Job], running: Vec<(AttemptId, Run)>, _waited: Duration) {
        for (host, attempts) in by_host(
            running.iter().flat_map(|(id, run)| run.parts().into_iter().map(|part| (part, id.clone()))),
        ) {
            let pending = self.drivers.of(&self.context.pool.settings.host(&host)).cancel(attempts);
            self.cancels.push((host, pending));
        }
    }

    /// A host whose shared disk hangs can neither start the helper nor find the `cancel` file. So its login shell is
    /// told to signal the supervisors.
    fn insist(&mut self, unfinished: &[&Job]) {
        let runs = unfinished.iter().filter_map(|job| job.state.run()).flat_map(Run::parts);
        for (host, holders) in by_host(runs.map(|run| (run, run.holder.clone()))) {
            self.drivers
                .connections
                .tell_shell(&self.context.pool.settings.host(&host), &shell_lines::terminate_line(&holders));
        }
    }

    /// The runner that should bring an end back may be busy with a long transfer, so this fetches ends too.
    fn wait(&mut self, unfinished: &[&Job], longest: Duration) {
        if self.fetched_at.elapsed() > FETCH_INTERVAL && self.cancels.is_empty() && self.fetches.is_empty() {
            self.fetched_at = Instant::now();
            for (host, attempts) in
                by_host(unfinished.iter().filter_map(|job| Some((job.state.run()?, job.attempt.id.clone()))))
            {
                let pending =
                    self.drivers.of(&self.context.pool.settings.host(&host)).fetch_results(attempts);
                self.fetches.push((host, pending));
            }
        }
        self.drivers.wait(longest);
        let fetches =
            take_answers(&mut self.fetches).into_iter().map(|(host, answer)| (host, answer.map(drop)));
        let answers = take_answers(&mut self.cancels).into_iter().chain(fetches);
        self.errors.extend(answers.filter_map(|(host, answer)| Some((host, answer.err()?.to_string()))));
    }

    /// The runners of full hosts learn that they may leave, and the dependants of the cancelled jobs are skipped.
    fn finish(&mut self) {
        let Ok(tickets) = Tickets::mine(&self.context.pool) else { return };
        tickets.wake_runners().or_log("wake the runners");
        if tickets.ids().is_ok_and(|ids| !ids.is_empty()) {
            background::reconcile(self.context, &[], &[]);
        }
    }

    fn slack(&self) -> Duration {
        Duration::ZERO
    }

    fn explain_delay(&mut self, unfinished: &[&Job], failure: Failure) -> Failure {
        let host = unfinished
            .iter()
            .flat_map(|job| job.unfinished_parts())
            .map(|(_, part)| part.host())
            .min()
            .unwrap_or("HOST");
        failure.details(reasons::by_host(self.errors.clone())).hint(format!(
            "it acts when the host can; if the host is gone for good: gpudibs clean-locks --force {host}"
        ))
    }
}

fn by_host<'a, T>(items: impl Iterator<Item = (&'a Run, T)>) -> BTreeMap<String, Vec<T>> {
    let mut groups = BTreeMap::<String, Vec<T>>::new();
    items.for_each(|(run, item)| groups.entry(run.host().into()).or_default().push(item));
    groups
}

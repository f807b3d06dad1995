//! Starting an attempt there: the host offers a claim, it is linked here, and the host is told.

use std::time::{Duration, Instant};

use gpudibs_jobs::index::Sign;
use gpudibs_jobs::{Attempt, Claim, Claimant, Holdings, Tickets};
use gpudibs_remote::protocol::{Outcome, Start};
use gpudibs_remote::supervisor;
use gpudibs_remote::unshared::{Errand, Tidings};

use super::watch::News;
use super::{Proxy, cargo, note_root, runner};
use crate::ssh::Trouble;

/// How long the host gets to act on the claim, before that is left to the runner.
const MOMENT: Duration = Duration::from_secs(5);

impl Proxy<'_> {
    /// Once the claim stands this cannot fail, so nobody moves on to another host.
    pub(super) fn start(&mut self, start: &Start) -> Result<Outcome, Trouble> {
        let (pool, id) = (self.pool, &start.attempt);
        let attempt = Attempt::open_mine(pool, id)?;
        if attempt.has_claim()? {
            return Ok(Outcome::Claimed);
        } else if let Some(why) = Holdings::over_limit(pool, start.gpus.len() as u32)? {
            return Ok(Outcome::OverLimit(why));
        }
        let spec = attempt.spec()?;
        let pushed = self.push(&spec)?;
        let cargo =
            cargo::pack(&spec, attempt.environment()?, &pushed, self.send_inheritance(&spec, &pushed)?);
        let offer = Errand::Offer(cargo.into(), start.clone());
        let (token, mut run) = match self.insist(|proxy| proxy.errand(offer.clone()))? {
            Tidings::Start(Outcome::Offered(claim)) => match *claim {
                Claim { token, by: Claimant::Run(run) } if is_token(&token) && run.unshared.is_some() => {
                    (token, run)
                }
                _ => return Err(Trouble::OffTopic),
            },
            Tidings::Start(Outcome::Claimed) if attempt.state()?.status() == gpudibs_jobs::Status::Queued => {
                return Ok(Outcome::Failed("the host has a claim on it that the pool has not".into()));
            }
            Tidings::Start(Outcome::Started { .. }) => return Err(Trouble::OffTopic),
            Tidings::Start(refusal) => return Ok(refusal),
            _ => return Err(Trouble::OffTopic),
        };
        (run.host, run.slurm) = (self.host.name.clone(), None);
        let sign = Sign { attempt: id.clone(), host: Some(run.host.clone()), token: token.clone() };
        let claim = Claim { token: token.clone(), by: Claimant::Run(run.clone()) };
        match supervisor::claim(pool, &attempt, &claim, &sign) {
            Ok(None) => {}
            Ok(Some(refusal)) => {
                let _ = self.errand(Errand::Forget(id.clone(), token));
                return Ok(refusal);
            }
            Err(error) => return Ok(Outcome::Failed(error.to_string())),
        }
        // Without this record the job still runs, and its commit shows as unknown.
        let _ = pushed.tree.git.map(|git| attempt.set_code_state(&git, spec.file_mode));
        self.see_it_begin(&attempt);
        let _ = runner::hand_over(self.context, &self.host, std::slice::from_ref(id));
        let _ =
            (gpudibs_jobs::note_start(pool), (!spec.may_retry()).then(|| Tickets::mine(pool)?.remove(id)));
        run.unshared.iter().for_each(|place| note_root(pool, &self.host, &place.remote_root));
        Ok(Outcome::Started { pid: run.holder.group.pid })
    }

    fn see_it_begin(&mut self, attempt: &Attempt) {
        let (mut flights, began) = (Vec::from_iter(self.flight(&attempt.id).ok().flatten()), Instant::now());
        let is_told = |(news, _): (Vec<News>, _)| matches!(news[..], [News::Told]);
        while self.insist(|proxy| proxy.watch(&mut flights)).is_ok_and(is_told) && began.elapsed() < MOMENT {
            std::thread::sleep((began.elapsed() / 2).max(Duration::from_millis(2)));
        }
    }
}

/// It becomes part of a file's name.
fn is_token(text: &str) -> bool {
    text.len() == 32 && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

//! Asking hosts about the attempts and runners that have gone quiet there.

use std::time::{Duration, Instant};

use gpudibs_pool::{Hints, LastFailure, Timestamp};
use gpudibs_protocol::Settle;

use super::drivers::{Drivers, take_answers};
use super::runners::hosts_without_runner;
use super::survey::survey_hosts;
use crate::context::Context;
use crate::failure::Result;
use crate::stale::StaleAttempts;
use crate::turns::Turns;

const TURN_PATIENCE: Duration = Duration::from_secs(5);
const LOGIN_PAUSE: Duration = Duration::from_secs(600);

pub fn reconcile(context: &Context, stale: StaleAttempts, hosts_to_probe: &[String]) -> Result<()> {
    let (pool, mut by_host) = (&context.pool, stale.by_host);
    let without_runner = hosts_without_runner(pool)?;
    for host in &without_runner {
        by_host.entry(host.clone()).or_default();
    }
    let (mut hints, mut turns) = (Hints::load(pool), Turns::new(pool));
    let has_refused = |(failure, at): (LastFailure, Timestamp)| {
        failure == LastFailure::LoginRefused && at.age() < LOGIN_PAUSE
    };
    by_host.retain(|host, _| !hints.last_failure(host).is_some_and(has_refused));

    let (mut drivers, mut asked, began) = (Drivers::new(context)?, Vec::new(), Instant::now());
    while !asked.is_empty() || (!by_host.is_empty() && began.elapsed() < TURN_PATIENCE) {
        // Another background process may be asking a host about other attempts, so this one waits for its turn.
        for (host, attempts) in by_host.extract_if(.., |host, _| turns.take("settle", host)) {
            let request = Settle { attempts, revive: without_runner.contains(&host) };
            let pending = drivers.of(&pool.settings.host(&host)).settle(request);
            asked.push((host, pending));
        }
        drivers.wait(Duration::from_millis(50));
        for (host, answer) in take_answers(&mut asked) {
            turns.give_back("settle", &host);
            match answer {
                Ok(settled) => {
                    settled.errors.iter().for_each(|error| context.warn(format!("{host}: {error}")));
                    hints.note_answer(&host);
                }
                Err(error) => {
                    context.warn(format!("{host}: {error}"));
                    hints.note_failure(&host, error.last_failure());
                }
            }
        }
    }
    drop(drivers);
    hints.save(pool);

    let hosts = hosts_to_probe.iter().filter(|host| turns.take("probe", host));
    survey_hosts(context, hosts.map(|host| pool.settings.host(host)).collect()).map(drop)
}

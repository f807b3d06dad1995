//! Which hosts should have one of this user's runners, and seeing that they do.

use std::collections::BTreeSet;
use std::time::Duration;

use gpudibs_jobs::{AttemptId, Ticket, Tickets, Waitlist, index};
use gpudibs_policy::{Criteria, Needs};
use gpudibs_pool::{Hints, Host, OrLog, Pool, Transport, account};
use gpudibs_process::logind;
use gpudibs_queue::runner_status;

use super::drivers::{Drivers, ask_all, take_answers};
use crate::background;
use crate::context::Context;
use crate::failure::Result;

/// The hosts that could serve one of these tickets, that may run a job they wait for, or from which a job is to be
/// brought back.
pub fn wanted<'a>(
    pool: &Pool,
    hints: &Hints,
    tickets: impl IntoIterator<Item = &'a Ticket>,
) -> BTreeSet<String> {
    let (mut kinds, mut has_dependencies): (Vec<&Needs>, _) = (Vec::new(), false);
    for ticket in tickets.into_iter().filter(|ticket| !ticket.held) {
        has_dependencies |= ticket.has_dependencies();
        if !kinds.iter().any(|kind| kind.fits_like(&ticket.needs)) {
            kinds.push(&ticket.needs);
        }
    }
    let rules = hints.rules(&pool.settings);
    let could_serve = |host: &&Host| {
        let view = hints.view(host);
        let fits = |needs: &&Needs| {
            host.takes(needs)
                && view.as_ref().is_none_or(|view| view.could_ever_fit(Criteria::new(needs, &rules)))
        };
        host.enabled && kinds.iter().any(fits)
    };
    let mut hosts: BTreeSet<String> =
        pool.settings.hosts.iter().filter(could_serve).map(|host| host.name.clone()).collect();
    if has_dependencies || pool.settings.unshared_hosts().next().is_some() {
        let heartbeats = index::heartbeats(pool, &account::my_name()).unwrap_or_default();
        let busy = heartbeats.into_iter().filter_map(|(heartbeat, _)| heartbeat.host);
        hosts.extend(busy.filter(|host| has_dependencies || !pool.settings.host(host).shared));
    }
    hosts
}

/// Those of the [`wanted`] hosts that have no live runner.
pub fn missing<'a>(
    pool: &Pool,
    hints: &Hints,
    tickets: impl IntoIterator<Item = &'a Ticket>,
) -> BTreeSet<String> {
    &wanted(pool, hints, tickets) - &hosts_with_runner(pool)
}

fn hosts_with_runner(pool: &Pool) -> BTreeSet<String> {
    runner_status::my_runners_by_time(pool)
        .into_iter()
        .filter(|runner| !runner.is_quiet())
        .map(|runner| runner.host)
        .collect()
}

/// Starts a background reconcile if a host that these tickets need has no runner.
pub fn start_missing<'a>(context: &Context, hints: &Hints, tickets: impl IntoIterator<Item = &'a Ticket>) {
    if !missing(&context.pool, hints, tickets).is_empty() {
        background::reconcile(context, &[], &[]);
    }
}

/// Tells one runner of these tickets. The other runners find them, or are started in the background.
pub fn tell(context: &Context, tickets: &[Ticket], ids: Vec<AttemptId>) -> Result<()> {
    let pool = &context.pool;
    let (hosts, live) = (wanted(pool, &Hints::load(pool), tickets), hosts_with_runner(pool));
    let mut hosts: Vec<String> = hosts.into_iter().collect();
    hosts.sort_by_key(|host| !live.contains(host));
    let (mut drivers, mut hosts, mut asked) = (Drivers::new(context)?, hosts.iter(), Vec::new());
    let is_told = loop {
        match hosts.next() {
            Some(host) => asked.push(((), drivers.of(&pool.settings.host(host)).hand_over(ids.clone()))),
            None if asked.is_empty() => break false,
            None => {}
        }
        drivers.wait(Duration::from_secs(1));
        if take_answers(&mut asked).iter().any(|(_, answer)| answer.is_ok()) {
            break true;
        }
    };
    if !is_told {
        context.warn("no host that could run it has answered; your next command tries again");
    }
    background::reconcile(context, &[], &[]);
    Ok(())
}

/// The hosts that need a runner started. Forgets the quiet runners that nothing needs.
pub fn hosts_without_runner(pool: &Pool) -> Result<BTreeSet<String>> {
    let me = account::my_name();
    Tickets::note_runners_checked(pool).or_log("note that the runners were checked");
    let mut list = Waitlist::read(pool, &me);
    // The runners of full hosts read no tickets, and so skip no job.
    while list.skip_jobs_with_failed_dependencies(pool)? {}
    let missing = missing(pool, &Hints::load(pool), list.entries.iter().map(|entry| &entry.ticket));
    let quiet =
        runner_status::my_runners_by_time(pool).into_iter().filter(runner_status::SeenRunner::is_quiet);
    quiet.filter(|runner| !missing.contains(&runner.host)).try_for_each(|runner| runner.forget(pool))?;
    Ok(missing)
}

/// Has the hosts replace this user's runners that would start a new job without what it counts on, such as its
/// folder for results or its limits.
pub fn replace_outdated(context: &Context) -> Result<()> {
    let helper = context.helper_name()?;
    let hosts = BTreeSet::from_iter(
        runner_status::outdated(&context.pool, &helper).into_iter().map(|runner| runner.host),
    );
    let hosts = hosts.iter().map(|host| context.pool.settings.host(host)).collect();
    for (host, answer) in ask_all(context, hosts, |drivers, host| drivers.of(host).hand_over(Vec::new()))? {
        if let Err(error) = answer {
            context.warn(format!("{}: {error}; your runner there could not be replaced", host.name));
        }
    }
    Ok(())
}

/// Says so if a logout from this machine would end jobs or runners. A host that is reached by ssh refuses them instead.
pub fn warn_of_logout(context: &Context) {
    let hosts = &context.pool.settings.hosts;
    let loss = if hosts.iter().any(|host| host.transport == Transport::Local) {
        "jobs on this machine will not outlive your logout"
    } else if hosts.iter().any(|host| !host.shared) {
        "after your logout, hosts without the shared disk get no jobs until your next command"
    } else {
        return;
    };
    if let Some(risk) = logind::risk_to_processes() {
        context.warn(format!("{loss}: {risk}; {}", risk.fix()));
    }
}

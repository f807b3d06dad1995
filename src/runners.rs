//! Which hosts should have one of this user's runners, and seeing that they do.

use std::collections::BTreeSet;
use std::time::Duration;

use gpudibs_jobs::{AttemptId, Ticket, Waitlist, index};
use gpudibs_policy::{Criteria, Needs};
use gpudibs_pool::{Hints, Host, Pool, Transport, account};
use gpudibs_remote::logind;
use gpudibs_remote::protocol::Request;
use gpudibs_remote::queue::presence;

use crate::context::Context;
use crate::failure::Result;
use crate::sessions::{self, Sessions};
use crate::{output, tend};

/// The hosts that could serve one of these tickets, that may run a job they wait for, or from which a job is to be
/// brought back.
fn wanted<'a>(pool: &Pool, hints: &Hints, tickets: impl IntoIterator<Item = &'a Ticket>) -> BTreeSet<String> {
    let (mut kinds, mut has_dependencies): (Vec<&Needs>, _) = (Vec::new(), false);
    for ticket in tickets.into_iter().filter(|ticket| !ticket.held) {
        has_dependencies |= !ticket.after.is_empty();
        if !kinds.contains(&&ticket.needs) {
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
        let signs = index::signs(pool, &account::my_name()).unwrap_or_default();
        let busy = signs.into_iter().filter_map(|(sign, _)| sign.host);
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
    &wanted(pool, hints, tickets) - &manned(pool)
}

fn manned(pool: &Pool) -> BTreeSet<String> {
    presence::sightings(pool)
        .into_iter()
        .filter(|runner| !runner.is_quiet())
        .map(|runner| runner.host)
        .collect()
}

/// Has the runners that these tickets lack started in the background.
pub fn start_missing<'a>(context: &Context, hints: &Hints, tickets: impl IntoIterator<Item = &'a Ticket>) {
    if !missing(&context.pool, hints, tickets).is_empty() {
        tend::in_background(context);
    }
}

/// As after a submit: one runner is told, and the others find out or are started in the background.
pub fn tell(context: &Context, tickets: &[Ticket], ids: Vec<AttemptId>) -> Result<()> {
    let (pool, request) = (&context.pool, Request::HandOver(ids));
    let (hosts, live) = (wanted(pool, &Hints::load(pool), tickets), manned(pool));
    let mut hosts: Vec<String> = hosts.into_iter().collect();
    hosts.sort_by_key(|host| !live.contains(host));
    let (mut sessions, mut hosts) = (Sessions::new(context)?, hosts.iter());
    let is_told = loop {
        match hosts.next() {
            Some(host) => sessions.ask(&pool.settings.host(host), request.clone()),
            None if !sessions.is_waiting() => break false,
            None => {}
        }
        if let Some((_, Ok(_))) = sessions.next(Duration::from_secs(1)) {
            break true;
        }
    };
    if !is_told {
        output::warn("no host that could run it has answered; your next command tries again");
    }
    tend::in_background(context);
    Ok(())
}

/// The hosts that need a runner started. Forgets the quiet runners that nothing needs.
pub fn unmanned_hosts(pool: &Pool) -> Result<BTreeSet<String>> {
    let me = account::my_name();
    let _ = pool.in_my_home(|home| home.touch(tend::RUNNERS_CHECKED));
    let list = Waitlist::read(pool, &me);
    let missing = missing(pool, &Hints::load(pool), list.entries.iter().map(|entry| &entry.ticket));
    let quiet = presence::sightings(pool).into_iter().filter(presence::Runner::is_quiet);
    quiet.filter(|runner| !missing.contains(&runner.host)).try_for_each(|runner| runner.forget(pool))?;
    Ok(missing)
}

/// Has the hosts replace this user's runners that would start a new job without what it counts on, such as its
/// folder for results or its limits.
pub fn replace_outdated(context: &Context) -> Result<()> {
    let helper = context.helper()?.file_name().unwrap_or_default().to_string_lossy();
    let hosts =
        BTreeSet::from_iter(presence::outdated(&context.pool, &helper).into_iter().map(|runner| runner.host));
    if hosts.is_empty() {
        return Ok(());
    }
    let questions =
        hosts.iter().map(|host| (context.pool.settings.host(host), Request::HandOver(Vec::new())));
    for (host, answer) in sessions::ask_all(context, questions.collect())? {
        if let Err(trouble) = answer {
            output::warn(format!("{}: {trouble}; your runner there could not be replaced", host.name));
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
        output::warn(format!("{loss}: {risk}; {}", risk.fix()));
    }
}

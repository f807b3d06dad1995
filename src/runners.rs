//! Which hosts should have one of this user's runners.

use std::collections::BTreeSet;

use gpudibs_jobs::{Ticket, index};
use gpudibs_policy::{Criteria, Needs};
use gpudibs_pool::{Hints, Host, Pool, account};
use gpudibs_remote::queue::presence;

/// The hosts that could serve one of these tickets, or that may run a job they wait for.
pub fn wanted<'a>(pool: &Pool, tickets: impl IntoIterator<Item = &'a Ticket>) -> BTreeSet<String> {
    let (mut kinds, mut has_dependencies): (Vec<&Needs>, _) = (Vec::new(), false);
    for ticket in tickets.into_iter().filter(|ticket| !ticket.held) {
        has_dependencies |= !ticket.after.is_empty();
        if !kinds.contains(&&ticket.needs) {
            kinds.push(&ticket.needs);
        }
    }
    let hints = Hints::load(pool);
    let rules = hints.rules(&pool.settings);
    let could_serve = |host: &&Host| {
        let view = hints.view(host);
        let fits = |needs: &&Needs| {
            needs.allows_host(&host.name)
                && view.as_ref().is_none_or(|view| view.could_ever_fit(Criteria { needs, rules: &rules }))
        };
        host.enabled && kinds.iter().any(fits)
    };
    let mut hosts: BTreeSet<String> =
        pool.settings.hosts.iter().filter(could_serve).map(|host| host.name.clone()).collect();
    if has_dependencies {
        hosts.extend(
            index::signs(pool, &account::my_name())
                .unwrap_or_default()
                .into_iter()
                .filter_map(|(sign, _)| sign.host),
        );
    }
    hosts
}

/// Those of the [`wanted`] hosts that have no live runner.
pub fn missing<'a>(pool: &Pool, tickets: impl IntoIterator<Item = &'a Ticket>) -> BTreeSet<String> {
    let mut hosts = wanted(pool, tickets);
    for runner in
        presence::runners(pool, &account::my_name(), None).into_iter().filter(presence::Runner::is_live)
    {
        hosts.remove(&runner.host);
    }
    hosts
}

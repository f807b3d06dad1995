//! The whole queue, as a command reads it.

use std::cell::OnceCell;
use std::collections::HashMap;

use gpudibs_jobs::{AttemptId, Holdings, Ticket, Waitlist, index, last_start};
use gpudibs_policy::{Contender, Needs, line};
use gpudibs_pool::{Pool, Timestamp, account, hosts};
use gpudibs_queue::runner_status::SeenRunner;

use crate::context::Context;

/// Everyone's tickets, in the order that the runners follow.
pub struct Queue<'a> {
    pub pool: &'a Pool,
    pub lists: Vec<Waitlist>,
    /// For each ticket: its list and its position there.
    pub tickets: HashMap<AttemptId, (usize, usize)>,
    pub places: HashMap<(usize, usize), usize>,
    pub holdings: Holdings,
    pub runners: Vec<OnceCell<Vec<SeenRunner>>>,
}

impl<'a> Queue<'a> {
    /// `newcomer` is a job that the user would submit.
    pub fn read(context: &'a Context, newcomer: Option<(&AttemptId, &Ticket)>) -> Queue<'a> {
        let pool = &*context.pool;
        let users = pool.users().and_then(|users| users.names()).unwrap_or_default();
        let mut lists: Vec<Waitlist> = users.iter().map(|user| Waitlist::read(pool, user)).collect();
        if let Some((id, ticket)) = newcomer {
            let me = account::my_name();
            lists.extend((!users.contains(&me)).then(|| Waitlist::new(&me)));
            lists.iter_mut().filter(|list| list.user == me).for_each(|list| list.suppose(id, ticket));
        }
        let (holdings, now) = (Holdings::look(pool).unwrap_or_default(), Timestamp::now());
        for list in &mut lists {
            // If this fails, a job is shown as waiting for a dependency that may be met.
            let _ = list.check_conditions(pool);
            // A running job keeps its ticket if it may be retried.
            let running = index::heartbeats(pool, &list.user)
                .unwrap_or_default()
                .into_iter()
                .filter(|(heartbeat, _)| heartbeat.host.is_some());
            let running: Vec<AttemptId> = running.map(|(heartbeat, _)| heartbeat.attempt).collect();
            list.entries.retain(|entry| !running.contains(&entry.id));
            // A job that no host may take has no place in line.
            let mut last: Option<(Needs, bool)> = None;
            for entry in &mut list.entries {
                let needs = &entry.ticket.needs;
                let known = last.take().filter(|(known, _)| known == needs);
                if last
                    .insert(known.unwrap_or_else(|| (needs.clone(), lack_of_hosts(pool, needs).is_some())))
                    .1
                {
                    entry.back_off();
                }
            }
            if list.user == account::my_name() {
                list.damaged.values().for_each(|(_, error)| context.warn(error.to_string()));
            }
        }
        let contenders: Vec<Contender> = lists
            .iter()
            .map(|list| Contender {
                user: &list.user,
                holds: holdings.of(&list.user),
                borrows: holdings.borrowed_by(&list.user),
                last_start: last_start(pool, &list.user),
                jobs: Some(list.ready(now)),
            })
            .collect();
        let places =
            [true, false].into_iter().flat_map(|with_gpus| line(&contenders, with_gpus).into_iter().zip(1..));
        let places = places.map(|(turn, place)| ((turn.user, turn.key), place)).collect();
        let tickets = lists.iter().enumerate().flat_map(|(at, list)| {
            list.entries.iter().enumerate().map(move |(key, entry)| (entry.id.clone(), (at, key)))
        });
        Queue {
            tickets: tickets.collect(),
            runners: lists.iter().map(|_| OnceCell::new()).collect(),
            pool,
            places,
            holdings,
            lists,
        }
    }
}

/// Why the pool has no host that a job with these needs may use, if it has none.
pub fn lack_of_hosts(pool: &Pool, needs: &Needs) -> Option<String> {
    if pool.settings.hosts.iter().any(|host| host.takes(needs)) {
        return None;
    }
    Some(match &needs.hosts[..] {
        [] => "every host that it may use has left the pool".into(),
        [host] => format!("its host {host} has left the pool"),
        named => format!(
            "its hosts {} have left the pool",
            hosts::fold(named.iter().map(String::as_str)).join(",")
        ),
    })
}

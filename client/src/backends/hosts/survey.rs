//! Where the hosts' views come from: the hosts themselves, or what their last probes left.

use gpudibs_locks::{CardLocks, LockName, Locks};
use gpudibs_policy::{Card, Gpu, HostView};
use gpudibs_pool::load_history::LastProbe;
use gpudibs_pool::{Hints, Host, Pool, Timestamp, parallel_map};
use gpudibs_protocol::Survey;

use super::drivers::ask_all;
use super::ssh::HostError;
use crate::context::Context;
use crate::failure::Result;

type Views = Vec<(Host, Result<HostView, HostError>)>;

/// Probes the hosts, and brings the hints up to date.
pub fn survey_hosts(context: &Context, hosts: Vec<Host>) -> Result<(Views, Hints)> {
    let (mut hints, mut views) = (context.take_hints(), Vec::new());
    for (host, view) in ask_all(context, hosts, |drivers, host| drivers.of(host).survey(Survey::of_gpus()))? {
        match &view {
            Ok(view) => hints.note_view(&host.name, view),
            Err(error) => hints.note_failure(&host.name, error.last_failure()),
        }
        views.push((host, view));
    }
    hints.save(&context.pool);
    Ok((views, hints))
}

/// Each host's last probe and its time, with the locks as they are now.
pub fn cached(pool: &Pool, hosts: &[Host]) -> Result<Vec<Option<(HostView, Timestamp)>>> {
    let glance = Locks::open(pool)?.glance()?;
    Ok(parallel_map(hosts, |host| {
        let LastProbe { probed_at, mut view } = LastProbe::read(pool, &host.name)?;
        let locks = Locks::open(pool).ok()?;
        // The locks of a host without the shared disk are as old as its probe.
        for card in view.cards.iter_mut().filter(|_| host.shared) {
            let name = LockName::gpu(&card.gpu.uuid).filter(|name| glance.contains_key(name));
            let slot = name.map(|name| CardLocks::read(&locks, &name)).unwrap_or_default();
            let mut now = Card {
                just_released: card.just_released,
                ..slot.card(card.gpu.clone(), &host.exclude_gpus, probed_at)
            };
            let jobs = |card: &Card| {
                (card.hold.clone(), Vec::from_iter(card.sharers.iter().map(|it| it.job_id.clone())))
            };
            if jobs(&now) == jobs(card) {
                now.sharers = card.sharers.clone();
            } else {
                // The probed figures are out of date, since the card has changed hands.
                now.gpu = Gpu {
                    utilization_gpu: None,
                    memory_used_mb: (!now.is_taken()).then_some(0),
                    ..card.gpu.emptied()
                };
            }
            *card = now;
        }
        Some((view, probed_at))
    }))
}

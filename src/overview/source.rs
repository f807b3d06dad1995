//! Where the hosts' views come from: the hosts themselves, or what their last probes left.

use gpudibs_locks::{LockName, Locks};
use gpudibs_policy::{Card, Gpu, HostView};
use gpudibs_pool::load_history::LastProbe;
use gpudibs_pool::{Hints, Host, Pool, Timestamp, side_by_side};
use gpudibs_remote::protocol::{Reply, Request};
use gpudibs_remote::survey::Slot;

use crate::context::Context;
use crate::failure::Result;
use crate::sessions;
use crate::ssh::{Answer, Trouble};

type Views = Vec<(Host, Result<HostView, Trouble>)>;

pub fn survey_request() -> Request {
    Request::Survey { probe: true, workdir: None, newcomer: None, expects_start: false }
}

pub fn view_in(answer: Answer) -> Result<HostView, Trouble> {
    if let Reply::View(view) = answer? { Ok(view) } else { Err(Trouble::OffTopic) }
}

/// Probes the hosts, and brings the hints up to date.
pub fn survey(context: &Context, hosts: Vec<Host>) -> Result<(Views, Hints)> {
    let questions = hosts.into_iter().map(|host| (host, survey_request())).collect();
    let (mut hints, mut views) = (Hints::load(&context.pool), Vec::new());
    for (host, answer) in sessions::ask_all(context, questions)? {
        let view = view_in(answer);
        match &view {
            Ok(view) => hints.note_view(&host.name, view),
            Err(trouble) => hints.note_lapse(&host.name, trouble.lapse()),
        }
        views.push((host, view));
    }
    hints.save(&context.pool);
    Ok((views, hints))
}

/// Each host's last probe and its time, with the locks as they are now.
pub fn cached(pool: &Pool, hosts: &[Host]) -> Result<Vec<Option<(HostView, Timestamp)>>> {
    let glance = Locks::open(pool)?.glance()?;
    Ok(side_by_side(hosts, |host| {
        let LastProbe { probed_at, mut view } = LastProbe::read(pool, &host.name)?;
        let locks = Locks::open(pool).ok()?;
        // The locks of a host without the shared disk are as old as its probe.
        for card in view.cards.iter_mut().filter(|_| host.shared) {
            let name = LockName::gpu(&card.gpu.uuid).filter(|name| glance.contains_key(name));
            let slot = name.map(|name| Slot::read(&locks, &name)).unwrap_or_default();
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
                // The figures are of another occupant.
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

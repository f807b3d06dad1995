//! Where the hosts' views come from: the hosts themselves, or what their last probes left.

use gpudibs_locks::{LockName, Locks};
use gpudibs_policy::{Gpu, HostView};
use gpudibs_pool::load_history::LastProbe;
use gpudibs_pool::{Hints, Host, Pool, Timestamp, side_by_side};
use gpudibs_remote::protocol::{Reply, Request};
use gpudibs_remote::survey;

use crate::context::Context;
use crate::failure::Result;
use crate::ssh::{self, Answer, Trouble};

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
    for (host, answer) in ssh::ask_all(context, questions)? {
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
    let locks = Locks::open(pool)?;
    let locked = locks.names()?;
    Ok(side_by_side(hosts, |host| {
        let LastProbe { probed_at, mut view } = LastProbe::read(pool, &host.name)?;
        for card in &mut view.cards {
            let name = LockName::gpu(&card.gpu.uuid).filter(|name| locked.contains(name));
            let hold = name.and_then(|name| locks.read_live(&name)).as_ref().map(survey::hold);
            // The figures are of another occupant.
            if hold != card.hold {
                card.gpu = Gpu { utilization_gpu: None, ..card.gpu.emptied() };
                card.gpu.memory_used_mb = card.gpu.memory_used_mb.filter(|_| hold.is_none());
            }
            (card.hold, card.excluded) = (hold, host.exclude_gpus.contains(&card.gpu.index));
        }
        Some((view, probed_at))
    }))
}

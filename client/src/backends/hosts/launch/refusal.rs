//! Why no host took a job. "Busy", "never" and "unreachable" are three different answers.

use gpudibs_jobs::WorkdirNotSeen;
use gpudibs_policy::{Amount, Criteria, Hold, Obstacle, count, gigabytes, memory_size};

use super::candidate::{Candidate, Stage, able_machines};
use crate::failure::{Failure, Kind};

pub fn explain(candidates: &[Candidate], criteria: Criteria) -> Failure {
    let gpus = criteria.needs.gpus as usize;
    let (heard, unheard): (Vec<_>, Vec<_>) = candidates
        .iter()
        .partition(|candidate| matches!(candidate.stage, Stage::Answered(_) | Stage::NoWorkdir(_)));
    let might_fit =
        |candidate: &&Candidate| candidate.hinted.as_ref().is_none_or(|view| view.could_ever_fit(criteria));
    let is_unasked = |candidate: &&Candidate| match candidate.stage {
        // This host was not waited for, since the hints say that it is full.
        Stage::Asked(at) => {
            candidate.best_grade.is_none()
                && at.elapsed() < Candidate::PATIENCE
                && !candidate.has_failed_lately()
        }
        _ => matches!(candidate.stage, Stage::Unasked) && !candidate.has_failed_lately(),
    };
    let host = if unheard.iter().all(is_unasked) { "no host" } else { "no host that answered" };

    let (able, wanted) = (able_machines(candidates, criteria), criteria.needs.host_count());

    if able >= wanted {
        let what = match gpus {
            0 => "a free core".into(),
            1 => "a free GPU".into(),
            _ => format!("{gpus} free GPUs"),
        };
        let amount = criteria.amount();
        let with = [
            (amount.cpus > 0).then(|| count(amount.cpus as usize, "CPU")),
            (amount.memory_mb > 0).then(|| format!("{} of RAM", memory_size(amount.memory_mb))),
        ];
        let what = Vec::from_iter(with.into_iter().flatten())
            .iter()
            .fold(what, |what, part| format!("{what} and {part}"));
        let idle_card = |candidate: &Candidate| {
            let mut obstacles = candidate
                .view()?
                .cards
                .iter()
                .filter(|card| card.is_idle())
                .filter_map(|card| card.obstacle(criteria));
            let obstacle = obstacles.find(|obstacle| {
                matches!(
                    obstacle,
                    Obstacle::Booked { begins_in_s: 1.., .. }
                        | Obstacle::Resting { .. }
                        | Obstacle::Held(Hold::Kept { .. })
                )
            })?;
            Some(format!("; an idle one on {} is {obstacle}", candidate.host.name))
        };
        Failure::new(
            Kind::NoGpuNow,
            format!(
                "{} {what}{}",
                if wanted > 1 { format!("fewer than {wanted} hosts have") } else { format!("{host} has") },
                candidates.iter().find_map(idle_card).unwrap_or_default()
            ),
        )
        .hint("leave out --now to wait in the queue")
    } else if heard.is_empty() || unheard.iter().any(might_fit) {
        let message = if heard.is_empty() {
            "no host could be used"
        } else if able > 0 {
            "too few of the hosts that could run this job could be used"
        } else {
            "no host that could run this job could be used"
        };
        Failure::failed(message).hint("`gpudibs doctor` gives the fix for each")
    } else if able > 0 {
        Failure::never_fits(format!(
            "the job needs {wanted} hosts, and only {able} could ever give it {}",
            count(gpus, "suitable GPU")
        ))
        .hint(
            "ask for fewer --nodes, or for fewer --gpus on each; two names for one machine count as one host",
        )
    } else if heard.iter().all(|candidate| candidate.view().is_none()) {
        let lacked = heard.iter().find_map(|candidate| match &candidate.stage {
            Stage::NoWorkdir(WorkdirNotSeen::Required(path)) => Some(path),
            _ => None,
        });
        match lacked {
            Some(path) => Failure::usage(format!("{host} has {path}, which the job requires"))
                .hint("put it on the shared disk, or at the same path on a host"),
            None => Failure::usage(format!("{host} sees the workdir"))
                .hint("submit from a folder on the shared disk, or name one with --workdir"),
        }
    } else if heard.iter().filter_map(|it| it.view()).all(|view| criteria.lack_of_arch(view.arch).is_some()) {
        Failure::never_fits(format!(
            "{host} has the processor type that this job is for, {}",
            criteria.arch()
        ))
        .hint("if its programs are built for another, name that with --arch")
    } else if let Some(why) = lack_of_every_host(candidates, criteria) {
        Failure::never_fits(why).hint("ask for less with --cpus or --mem")
    } else if let Some(share_mb) = criteria.needs.share_mb.filter(|_| gpus == 1) {
        let [share, reserve] = [share_mb, criteria.rules.sharing.reserve_mb].map(gigabytes);
        Failure::usage(format!("no card could ever give a share of {share}, and keep a reserve of {reserve}"))
            .hint("ask for less, or leave out --share to have a card to yourself")
    } else {
        Failure::never_fits(format!("no host could ever give this job {}", count(gpus, "suitable GPU")))
            .hint("ask for less; `gpudibs gpus --long` shows what there is")
    }
}

/// Why no host could ever give the job its processors and its memory, if none could.
fn lack_of_every_host(candidates: &[Candidate], criteria: Criteria) -> Option<String> {
    let all =
        candidates.iter().filter_map(|candidate| candidate.view().or(candidate.hinted.as_ref())?.resources);
    let (all, Amount { cpus, memory_mb }) = (Vec::from_iter(all), criteria.amount());
    if all.iter().any(|resources| resources.lack_for_good(criteria.amount()).is_none()) {
        return None;
    }

    Some(match all.iter().map(|resources| resources.total.memory_mb).max()? {
        most_mb if most_mb < memory_mb => {
            format!("no host has {} of RAM; the largest has {}", memory_size(memory_mb), memory_size(most_mb))
        }
        _ if memory_mb > 0 => {
            format!("no host has both {} and {} of RAM", count(cpus as usize, "CPU"), memory_size(memory_mb))
        }
        _ => format!("no host has {}", count(cpus as usize, "CPU")),
    })
}

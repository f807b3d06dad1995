//! On which hosts a waiting job across hosts is to run. The file `reserved.json` in its attempt's folder names them all.
//!
//! A runner learns of other hosts from the statuses of its user's runners there. It reads those of the job's hosts, and
//! of a few more that look free by the hints and the locks. Whichever of the best hosts first finds that they are not the
//! recorded ones writes the file anew.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use gpudibs_jobs::{Attempt, AttemptId, Entry, Tickets, files};
use gpudibs_locks::Locks;
use gpudibs_policy::{
    Card, ChosenHosts, Criteria, Hold, HostOption, HostView, Part, Room, best_hosts, best_possible_grade,
    is_worth_moving, sure_to_fit_at,
};
use gpudibs_pool::{Hints, Pool, Result, account, record};
use serde::{Deserialize, Serialize};

use crate::runner_registry;
use crate::runner_status::RunnerStatus;

/// How many statuses are read to choose a job's hosts, beyond as many as it needs.
const SPARE_HOSTS: usize = 16;
/// How long what has been read of other hosts serves for further plans.
const FRESH: Duration = Duration::from_millis(400);
/// How long after a submit its runners may still be starting.
const RUNNERS_STARTING: Duration = Duration::from_secs(10);
/// How long a host is taken to need whose free cards are reserved for another job.
const BEHIND_RESERVATION: Duration = Duration::from_secs(600);

#[derive(Clone, Serialize, Deserialize)]
pub struct ReservedHosts {
    pub hosts: Vec<String>,
    /// How often they have been changed for hosts on which the job would fit sooner.
    moves: u32,
}

impl ReservedHosts {
    pub fn read(pool: &Pool, id: &AttemptId) -> Option<ReservedHosts> {
        record::read(&Attempt::open(&pool.jobs().ok()?, id).ok()??.dir, files::RESERVED).ok()?
    }

    /// Records them, and tells the runners.
    pub fn write(&self, pool: &Pool, id: &AttemptId) -> Result<()> {
        Attempt::open_mine(pool, id)?.dir.replace_unsynced(files::RESERVED, &record::encode(self))?;
        Tickets::mine(pool)?.notify_runners()
    }
}

#[derive(Default)]
pub struct OtherHosts {
    read_at: Option<Instant>,
    /// By user and host: the runner's status, and whether any job has a reservation there.
    statuses: HashMap<(String, String), Option<(RunnerStatus, bool)>>,
    /// The hosts by the hints, with the locks of their ordinary jobs.
    hinted: Option<Vec<(String, Option<HostView>)>>,
    /// The UUIDs of other hosts' cards that the present plan has given away.
    given: Vec<String>,
    /// The hosts that the present plan has chosen anew. The job's own runner is to record them.
    pub moves: HashMap<AttemptId, ReservedHosts>,
    /// How soon the caller's plan is to be made again, since no news comes of what happens on other hosts.
    pub look_again: Option<Duration>,
}

/// Another host as it is for one job.
struct Seen {
    name: String,
    view: HostView,
    soonest: Room,
}

impl OtherHosts {
    pub fn begin_plan(&mut self) {
        if self.read_at.is_none_or(|at| at.elapsed() > FRESH) {
            (self.read_at, self.statuses, self.hinted) = (Some(Instant::now()), HashMap::new(), None);
        }
        (self.given, self.moves) = Default::default();
    }

    /// What the host `here`, which has `view` for the job, is to do for it.
    pub fn part_of(
        &mut self,
        pool: &Pool,
        here: &str,
        view: &HostView,
        entry: &Entry,
        criteria: Criteria,
        may_wait: bool,
    ) -> Part {
        let Entry { id, ticket, .. } = entry;
        let is_new = ticket.not_before.unwrap_or(ticket.submitted_at).age() < RUNNERS_STARTING;
        let recorded =
            ReservedHosts::read(pool, id).filter(|it| it.hosts.len() == criteria.needs.host_count());
        let see = |this: &mut OtherHosts, names: &[String]| {
            let listed = pool
                .settings
                .hosts
                .iter()
                .filter(|host| names.contains(&host.name) && host.enabled && host.takes(criteria.needs));
            Vec::from_iter(listed.filter_map(|host| match host.name == here {
                true => Some(Seen { name: here.into(), view: view.clone(), soonest: Room::Free }),
                false => this.see(pool, &host.name, id, criteria, is_new),
            }))
        };
        let mut names = recorded.as_ref().map(|it| it.hosts.clone()).unwrap_or_default();
        let mut seen = see(self, &names);
        let (mut chosen, mut is_move) = (choose(&seen, criteria), false);
        let old_wait = chosen.as_ref().map(|chosen| chosen.room.wait());
        let moves = recorded.as_ref().map_or(0, |it| it.moves);
        if old_wait != Some(None) {
            names.extend(
                self.candidates(pool, criteria, may_wait && old_wait.is_none())
                    .into_iter()
                    .chain([here.into()]),
            );
            let all = see(self, &names);
            let is_better = |new: &ChosenHosts<usize>| {
                new.room
                    .wait()
                    .zip(old_wait.flatten())
                    .is_none_or(|(new, old)| is_worth_moving(new, old, moves))
            };
            if let Some(better) = choose(&all, criteria).filter(is_better) {
                (seen, chosen, is_move) = (all, Some(better), true);
            }
        }
        let chosen = chosen.filter(|chosen| may_wait || chosen.room.wait().is_none());
        let is_here = chosen.iter().flat_map(|chosen| &chosen.hosts).any(|(at, _)| seen[*at].name == here);
        if criteria.asker.is_some_and(|asker| asker.user == account::my_name()) {
            // A runner that has no view yet may have just been started.
            let is_awaited = |status: &Option<(RunnerStatus, bool)>| {
                status.as_ref().is_none_or(|(it, _)| it.view.is_none())
            };
            let is_soon = is_here || (chosen.is_none() && self.statuses.values().any(is_awaited));
            let pause = Duration::from_secs(if is_soon { 1 } else { 5 });
            self.look_again = Some(self.look_again.map_or(pause, |other| other.min(pause)));
        }
        let Some(chosen) = chosen else { return Part::NoHosts };
        if is_move && is_here {
            let hosts = chosen.hosts.iter().map(|(at, _)| seen[*at].name.clone()).collect();
            let moves = moves.saturating_add(old_wait.is_some().into());
            self.moves.insert(id.clone(), ReservedHosts { hosts, moves });
        }
        let others = || chosen.hosts.iter().filter(|(at, _)| seen[*at].name != here);
        if chosen.room.wait().is_none() {
            self.given.extend(
                others()
                    .flat_map(|(_, offer)| offer)
                    .flat_map(|offer| &offer.gpus)
                    .map(|gpu| gpu.uuid.clone()),
            );
            return Part::Gathers { is_here, model: chosen.model.clone() };
        }
        let now = criteria.asker.map_or(0, |asker| asker.now);
        let each = others().map(|(at, _)| sure_to_fit_at(&seen[*at].view, criteria, now));
        Part::Waits {
            is_here,
            others_fit_at: each.collect::<Option<Vec<_>>>().and_then(|times| times.into_iter().max()),
        }
    }

    /// `None` for a host whose runner will not start the job. For a job that `is_new`, that runner may be yet to come,
    /// and the hints stand in for it, so that no later job passes meanwhile.
    fn see(
        &mut self,
        pool: &Pool,
        host: &str,
        id: &AttemptId,
        criteria: Criteria,
        is_new: bool,
    ) -> Option<Seen> {
        let (user, name) = (criteria.asker?.user, host.to_owned());
        let read = || runner_registry::status_and_reservation_on(pool, host, user);
        let known = self.statuses.entry((user.into(), host.into())).or_insert_with(read).clone();
        let Some((status, has_reservation)) =
            known.filter(|(status, _)| status.view.is_some() || status.probe_fault.is_some())
        else {
            let (_, view) = is_new.then(|| self.hinted(pool))?.iter().find(|(other, _)| other == host)?;
            return Some(Seen { name, view: view.clone()?, soonest: Room::Free });
        };
        let is_able = status.fault.is_none() && status.refused.iter().all(|(refused, _)| refused != id);
        let mut view = status.view.clone().filter(|_| is_able)?;
        if let Some(own) = status.gatherings.iter().find(|gathering| gathering.attempt == *id) {
            // Its runner has set these cards aside, and may have locked them already.
            let free = |card: &Card| Card { gpu: card.gpu.emptied(), ..Card::default() };
            let cards =
                view.cards.iter().filter(|card| own.gpu_uuids.contains(&card.gpu.uuid)).map(free).collect();
            return Some(Seen {
                name,
                view: HostView { cards, free_cores: 1, arch: view.arch, ..HostView::default() },
                soonest: own.room,
            });
        }
        // A status may be older than the end of the job's last attempt, whose cards are free by now.
        for card in &mut view.cards {
            if card.hold.take_if(|hold| hold.is_lock_of(id.job.as_str())).is_some() {
                (card.gpu, card.is_preemptible) = (card.gpu.emptied(), false);
            }
        }
        let taken = Vec::from_iter(
            status.gatherings.iter().flat_map(|gathering| &gathering.gpu_uuids).chain(&self.given),
        );
        for card in view.cards.iter_mut().filter(|card| taken.contains(&&card.gpu.uuid)) {
            card.hold = Some(some_job());
        }
        let is_behind = has_reservation && !status.holds_cards_for(id) && criteria.needs.counted_gpus() > 0;
        Some(Seen { name, view, soonest: if is_behind { Room::In(BEHIND_RESERVATION) } else { Room::Free } })
    }

    fn hinted(&mut self, pool: &Pool) -> &[(String, Option<HostView>)] {
        self.hinted.get_or_insert_with(|| {
            let (hints, locks) =
                (Hints::load(pool), Locks::open(pool).and_then(|locks| Ok((locks.glance()?, locks))).ok());
            let preemptible = locks.as_ref().map(|(_, locks)| locks.preemptible_jobs()).unwrap_or_default();
            let is_to_be_had =
                |card: &Card| preemptible.iter().any(|job| job.gpu_uuids.contains(&card.gpu.uuid));
            let with_locks = |host| {
                let mut view = hints.view(host)?;
                locks.iter().for_each(|(glance, locks)| locks.mark(glance, &mut view));
                for card in view.cards.iter_mut().filter(|card| card.hold.is_some()) {
                    card.hold = (!is_to_be_had(card)).then(some_job);
                }
                Some(view)
            };
            pool.settings
                .hosts
                .iter()
                .filter(|host| host.enabled)
                .map(|host| (host.name.clone(), with_locks(host)))
                .collect()
        })
    }

    /// The hosts whose statuses are worth reading, the best first. `even_if_full` includes those that look full.
    fn candidates(&mut self, pool: &Pool, criteria: Criteria, even_if_full: bool) -> Vec<String> {
        let hinted = self.hinted(pool);
        let rank = |(name, view): &(String, Option<HostView>)| {
            let Some(view) = view else { return Some((false, None, name.clone())) };
            let grade = best_possible_grade(view, criteria);

            (view.could_ever_fit(criteria) && (grade.is_some() || even_if_full))
                .then(|| (grade.is_none(), grade, name.clone()))
        };
        let mut ranked = Vec::from_iter(
            hinted.iter().filter(|(name, _)| criteria.needs.allows_host(name)).filter_map(rank),
        );
        ranked.sort();
        ranked.into_iter().take(criteria.needs.host_count() + SPARE_HOSTS).map(|(.., name)| name).collect()
    }
}

/// A job of which nothing is known but that it will end.
fn some_job() -> Hold {
    Hold::Job { job_id: String::new(), user: String::new(), ends_by: None }
}

fn choose(seen: &[Seen], criteria: Criteria) -> Option<ChosenHosts<usize>> {
    let options = seen.iter().enumerate().map(|(host, seen)| HostOption {
        host,
        view: &seen.view,
        soonest: seen.soonest,
    });
    best_hosts(&Vec::from_iter(options), criteria)
}

//! A job that has just been submitted, and the queue that was there before it.

use gpudibs_jobs::rests::CardRecords;
use gpudibs_jobs::{AttemptId, Ticket};
use gpudibs_policy::{Card, Criteria, Hold, HostView, PreemptibleJob, best_offer};
use gpudibs_pool::{Hints, Pool, Result, account};

use crate::runner_registry;
use crate::scheduler::{HostScheduler, SchedulerInput};

/// A fresh submit obeys the order too: of the host's free cards, it is shown only those that the
/// queue would give it, and likewise of the pre-emptible jobs. It also sees which cards rest for its user.
pub fn admit(pool: &Pool, host: &str, view: &mut HostView, id: AttemptId, ticket: Ticket) -> Result<()> {
    let (rules, needs, me) = (Hints::rules_on(pool, view), ticket.needs.clone(), account::my_name());
    CardRecords::of(pool, view).mark(view);
    let asker = gpudibs_pool::asker(&me, ticket.time_limit());
    let criteria = Criteria::new(&needs, &rules).by(asker);
    if let Some(request) = view.take_request(id.job.as_str()) {
        // The job has had its turn.
        view.preemptible.retain(|job| request.victims.contains(&job.token));
        return Ok(());
    } else if best_offer(&view.without_preemptible(), criteria).is_none() {
        return Ok(());
    }
    let mut scheduler = HostScheduler::new(host);
    scheduler.mine().refresh(pool);
    scheduler.mine().check_conditions(pool)?;
    if scheduler.mine.entries.is_empty() {
        scheduler.neighbours.look(pool, host, None)?;
        if scheduler.neighbours.present.is_empty() {
            return Ok(());
        }
    }
    scheduler.reserved_for =
        runner_registry::status_on(pool, host, &me).and_then(|status| status.reserved_for);
    scheduler.newcomer = Some(id.clone());
    scheduler.mine().add_provisional(id.clone(), ticket);
    let decision = scheduler.decide(
        pool,
        SchedulerInput { view, rules: &rules, claimed: &[], is_lead: false, is_called: true },
    )?;

    let is_newcomer = |key: &usize| scheduler.mine.entries[*key].id == id;
    let preemption = decision
        .preemptions
        .iter()
        .find(|(key, _)| is_newcomer(key))
        .map(|(_, it)| it)
        .or(scheduler.part_for(&id));
    let start = decision.starts.iter().find(|(key, _)| is_newcomer(key)).map(|(_, gpus)| gpus);
    let given = start.or(preemption.map(|preemption| &preemption.gpus));
    let is_victim = |job: &PreemptibleJob| {
        preemption.is_some_and(|it| it.victims.iter().any(|victim| victim.token == job.token))
    };
    view.preemptible.retain(is_victim);
    let first_of_mine = scheduler
        .mine
        .entries
        .iter()
        .find(|entry| entry.id != id)
        .map(|entry| (me.clone(), entry.id.clone()));
    let Some((user, ahead)) = decision
        .first
        .clone()
        .filter(|(_, ahead)| *ahead != id)
        .or(first_of_mine.filter(|_| given.is_none()))
    else {
        return Ok(());
    };
    if given.is_none() {
        view.free_cores = 0;
    }
    let is_free = |card: &Card| card.obstacle(criteria).is_none();
    for card in view
        .cards
        .iter_mut()
        .filter(|card| is_free(card) && given.is_none_or(|gpus| !gpus.contains(&card.gpu)))
    {
        card.hold = Some(Hold::Kept { job_id: ahead.job.to_string(), user: user.clone() });
    }
    Ok(())
}

//! What a fresh look says of an attempt that its list has as ready.

use gpudibs_jobs::{Attempt, Tickets, Waitlist};
use gpudibs_pool::{Pool, Result};

pub enum Confirmation {
    Ready,
    /// It has been put on hold, or a job that it depends on has been retried. Its entry now says so.
    NotYet,
    Unfit(String),
    /// It was to have jobs here give way, but has them do so on another host, or must pause before it asks again.
    MayNotPreempt,
    Claimed,
    Missing,
}

impl Confirmation {
    /// `key` is the attempt's position in the list. `preempts` says that it is to have jobs on the host give way.
    pub fn of(
        pool: &Pool,
        list: &mut Waitlist,
        key: usize,
        host: &str,
        checks_workdir: bool,
        checks_ticket: bool,
        preempts: bool,
    ) -> Result<Confirmation> {
        let (jobs, id) = (pool.cached_jobs()?, list.entries[key].id.clone());
        let Some(attempt) = Attempt::open(&jobs, &id)?.filter(|attempt| attempt.user() == list.user) else {
            return Ok(Confirmation::Missing);
        };
        if attempt.has_claim()? {
            return Ok(Confirmation::Claimed);
        }
        if preempts && !attempt.may_preempt_on(host, &list.entries[key].ticket.needs)? {
            return Ok(Confirmation::MayNotPreempt);
        }
        if checks_ticket
            && let Some(mut ticket) =
                Tickets::of(pool, &list.user)?.map_or(Ok(None), |tickets| tickets.read(&id))?
            && !list.is_ready_now(pool, &pool.jobs()?, &mut ticket)
        {
            list.entries[key].ticket = ticket;
            return Ok(Confirmation::NotYet);
        }
        let seen = match checks_workdir {
            true if pool.settings.host(host).shared => attempt.spec()?.workdir.check_here(),
            // The runner of a host without the shared disk is not on that host.
            true => attempt.spec()?.workdir.check_folder_here(),
            false => Ok(()),
        };
        Ok(seen.map_or_else(|error| Confirmation::Unfit(error.to_string()), |()| Confirmation::Ready))
    }
}

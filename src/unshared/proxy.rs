//! Answers what any host is asked, for one that cannot see the pool.

use std::collections::HashSet;
use std::time::Duration;

use gpudibs_jobs::{Attempt, AttemptId, index};
use gpudibs_policy::HostView;
use gpudibs_pool::load_history::{self, LastProbe};
use gpudibs_pool::{Host, Pool, Timestamp};
use gpudibs_remote::protocol::{Reply, Request, Sweep, Swept};
use gpudibs_remote::queue;
use gpudibs_remote::unshared::{Errand, Tidings};

use super::runner;
use super::watch::{Flight, News};
use crate::context::Context;
use crate::ssh::{Answer, Connections, Trouble};

const TRIES: usize = 3;

pub struct Proxy<'a> {
    pub(super) context: &'a Context,
    pub(super) pool: &'a Pool,
    pub(super) host: Host,
    pub(super) connections: Connections<'a>,
    /// The pins that the host has given a tree.
    pub(super) pinned: HashSet<String>,
}

impl<'a> Proxy<'a> {
    pub fn new(context: &'a Context, host: &Host) -> Result<Proxy<'a>, Trouble> {
        let connections = Connections::new(context).map_err(|failure| Trouble::from(&failure))?;
        Ok(Proxy { context, pool: &context.pool, host: host.clone(), connections, pinned: HashSet::new() })
    }

    pub fn answer(&mut self, request: Request) -> Answer {
        Ok(match request {
            Request::Survey { probe, newcomer, expects_start, .. } => {
                let mut view = self.survey(probe, expects_start)?;
                if let Some((id, ticket)) = newcomer.map(|boxed| *boxed) {
                    queue::admit(self.pool, &self.host.name, &mut view, id, ticket)?;
                }
                Reply::View(view)
            }
            Request::HandOver(attempts) => {
                // The code is to go as it is now, and whoever submits it is to hear if it cannot.
                for id in &attempts {
                    let spec = Attempt::open_mine(self.pool, id)?.spec()?;
                    self.host.takes(&spec.needs).then(|| self.push(&spec)).transpose()?;
                }
                runner::hand_over(self.context, &self.host, &attempts).map(|()| Reply::Done)?
            }
            Request::Start(start) => Reply::Start(self.start(&start)?),
            Request::Cancel(attempts) => {
                let mut flights = Vec::from_iter(attempts.iter().filter_map(|id| self.flight(id).ok()?));
                flights.iter_mut().for_each(Flight::cancel);
                self.watch(&mut flights)?;
                runner::hand_over(self.context, &self.host, &attempts).map(|()| Reply::Done)?
            }
            Request::Settle { attempts, revive } => Reply::Swept(self.catch_up(attempts, revive)?),
            Request::Sweep(sweep) => {
                let of_locks = Sweep { names: Vec::new(), attempts: Vec::new(), revive: false, ..sweep };
                let Reply::Swept(Swept { locks, .. }) = self.ask(Request::Sweep(of_locks))? else {
                    return Err(Trouble::OffTopic);
                };
                let settled = (!sweep.dry_run).then(|| self.catch_up(sweep.attempts, sweep.revive));
                Reply::Swept(Swept { locks, ..settled.transpose()?.unwrap_or_default() })
            }
            other => self.ask(other)?,
        })
    }

    pub(super) fn survey(&mut self, probe: bool, expects_start: bool) -> Result<HostView, Trouble> {
        let (probed_at, request) =
            (Timestamp::now(), Request::Survey { probe, workdir: None, newcomer: None, expects_start });
        let Reply::View(mut view) = self.ask(request)? else { return Err(Trouble::OffTopic) };
        if probe {
            load_history::record(self.pool, &self.host.name, &LastProbe { probed_at, view: view.clone() });
            load_history::add_advice(self.pool, &self.host.name, &mut view);
        }
        Ok(view)
    }

    /// Brings in all that has ended, and leaves the rest to the runner.
    fn catch_up(&mut self, attempts: Vec<AttemptId>, revive: bool) -> Result<Swept, Trouble> {
        // Those that were asked for come first.
        let mut seen = HashSet::new();
        let all = attempts.into_iter().chain(index::attempts_on(self.pool, &self.host.name)?);
        let attempts = Vec::from_iter(all.filter(|id| seen.insert(id.clone())));
        let (mut swept, mut flights) = (Swept::default(), Vec::new());
        for id in &attempts {
            flights
                .extend(self.flight(id).map_err(|error| swept.errors.push(error.to_string())).ok().flatten());
        }
        let (news, _) = self.watch(&mut flights)?;
        if revive || news.iter().any(|news| !matches!(news, News::Over(_))) {
            runner::hand_over(self.context, &self.host, &[])?;
        }
        for (flight, news) in flights.iter().zip(news) {
            let id = &flight.attempt.id;
            match news {
                News::Over(fate) => match self.collect(flight, &fate) {
                    Ok(end) => swept.settled.push((id.clone(), end)),
                    Err(trouble) => swept.errors.push(format!("job {}: {trouble}", id.job.short())),
                },
                News::Unknown(why) => swept.errors.push(format!("job {}: {why}", id.job.short())),
                _ => {}
            }
        }
        if swept.settled.iter().any(|(_, end)| end.retry) {
            runner::hand_over(self.context, &self.host, &[])?;
        }
        Ok(swept)
    }

    pub(super) fn errand(&mut self, errand: Errand) -> Result<Tidings, Trouble> {
        let reply = self.ask(Request::Unshared(errand.into()))?;
        if let Reply::Unshared(tidings) = reply { Ok(tidings) } else { Err(Trouble::OffTopic) }
    }

    /// For a question that may be put again if its answer is lost.
    pub(super) fn insist<T>(
        &mut self,
        mut ask: impl FnMut(&mut Self) -> Result<T, Trouble>,
    ) -> Result<T, Trouble> {
        for _ in 1..TRIES {
            match ask(self) {
                Err(Trouble::Dropped(_)) => {}
                answer => return answer,
            }
        }
        ask(self)
    }

    /// Sends the helper first, if the host lacks this release's.
    fn ask(&mut self, request: Request) -> Answer {
        match self.ask_once(request.clone()) {
            Err(Trouble::NoPool(_)) => {
                self.connections.install(&self.host).and_then(|()| self.ask_once(request))
            }
            answer => answer,
        }
    }

    fn ask_once(&mut self, request: Request) -> Answer {
        self.connections.ask(&self.host, request);
        loop {
            if let Some((_, answer)) = self.connections.next(Duration::from_secs(1), None) {
                return answer;
            }
        }
    }
}

//! Answering one launcher, over standard input and output.

use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use gpudibs_jobs::Attempt;
use gpudibs_policy::HostView;
use gpudibs_pool::load_history::{self, LastProbe};
use gpudibs_pool::{OsText, Pool, Timestamp, WithPath, error_log, fault};
use gpudibs_process::{frames, logind, roles, sys};
use gpudibs_protocol::{AnyRequest, Attach, Cancel, Envelope, HostFault, Request, Survey};

use crate::hand_over::hand_over;
use crate::probe::{Driver, Prober};
use crate::supervisor::{self, Standby};
use crate::{
    attached, autostart, bookings, clean_locks, diagnose, job_processes, network, orphans, preempt, survey,
    synced,
};

/// How often a probe goes into the load history, for a launcher that keeps asking.
const RECORD_AGAIN: Duration = Duration::from_secs(30);

pub fn serve() -> io::Result<()> {
    sys::close_inherited();
    sys::allow_waiting();
    let (mut opened, mut session, driver) = (None, Session::default(), Driver::default());
    let input = io::stdin();
    loop {
        let Some(Envelope { pool: path, pool_toml, host, request }) = frames::receive(&mut input.lock())?
        else {
            break;
        };
        let open = || match &pool_toml {
            Some(pool_toml) => synced::open_pool(&path.to_string(), pool_toml),
            None => Pool::open(path.as_path()),
        };
        let reply = match opened.get_or_insert_with(open) {
            Ok(pool) => {
                error_log::start(roles::SERVE, pool.path());
                let prober = Prober {
                    settings: &pool.settings.probe,
                    host: &host,
                    caller: Some(input.as_fd()),
                    driver: &driver,
                };
                session.answer(pool, prober, request)
            }
            Err(error) => frames::frame(&Err::<(), _>(HostFault::Other(error.to_string()))),
        };
        fault::point("reply", path.as_path());
        io::stdout().write_all(&reply).and_then(|()| io::stdout().flush())?;
        if let Some(socket) = session.attached.take() {
            drop((session, driver));
            return attached::join(socket);
        }
    }
    if let Some((Ok(pool), (host, probe))) = opened.zip(session.unrecorded) {
        load_history::record(&pool, &host, &[probe]);
    }
    Ok(())
}

/// What is kept from one request to the next.
#[derive(Default)]
struct Session {
    standby: Option<Standby>,
    /// A host's name and its probe, recorded only when the session ends so that a launch does not wait for the write.
    unrecorded: Option<(String, LastProbe)>,
    recorded_at: Option<Instant>,
    /// What the connection carries after this reply.
    attached: Option<UnixStream>,
    draft: Option<synced::CodeDraft>,
}

/// The frame that answers a request. The compiler so checks each reply against its request.
#[expect(clippy::boxed_local, reason = "that is how `AnyRequest` has them")]
fn reply<R: Request>(request: Box<R>, answer: impl FnOnce(R) -> Result<R::Reply, HostFault>) -> Vec<u8> {
    frames::frame(&answer(*request))
}

impl Session {
    fn answer(&mut self, pool: &Pool, prober: Prober, request: AnyRequest) -> Vec<u8> {
        // A start goes on whether or not the launcher stays.
        let (host, for_start) = (prober.host, Prober { caller: None, ..prober });
        // A draft of the code lasts for one request.
        let draft = self.draft.take();
        match request {
            AnyRequest::Survey(it) => reply(it, |it| self.survey(pool, &prober, it)),
            AnyRequest::CheckWorkdir(it) => reply(it, |it| Ok(it.0.check_here()?)),
            AnyRequest::Start(it) => {
                reply(it, |it| Ok(supervisor::start(pool, &for_start, &it, self.standby.take())))
            }
            AnyRequest::AskToYield(it) => reply(it, |it| {
                let prepare = || self.standby = self.standby.take().or_else(|| Standby::new(pool, host));
                Ok(preempt::ask_and_wait(pool, &it, prepare)?)
            }),
            AnyRequest::AskSupervisor(it) => {
                reply(
                    it,
                    |it| Ok(Attempt::open_mine(pool, &it.attempt)?.ask_supervisor(it.rank, it.request)?),
                )
            }
            AnyRequest::HandOver(it) => reply(it, |it| hand_over(pool, host, &it.0).map(drop)),
            AnyRequest::Autostart(it) => reply(it, |it| autostart::set(pool, host, it.0)),
            AnyRequest::Cancel(it) => reply(it, |it| cancel(pool, &it)),
            AnyRequest::Settle(it) => reply(it, |it| Ok(clean_locks::settle_all(pool, host, &it))),
            AnyRequest::CleanLocks(it) => reply(it, |it| Ok(clean_locks::clean(pool, &prober, &it)?)),
            AnyRequest::Book(it) => reply(it, |it| Ok(bookings::book(pool, &it.booking, &it.gpus)?)),
            AnyRequest::Unbook(it) => reply(it, |it| Ok(bookings::unbook(pool, &it.0)?)),
            AnyRequest::Attach(it) => reply(it, |it| self.attach(pool, &it)),
            AnyRequest::Exec(it) => reply(it, |it| {
                let socket =
                    attached::exec::connect(&it.0).map_err(|error| HostFault::Other(error.to_string()))?;
                self.attached = Some(socket);
                Ok(())
            }),
            AnyRequest::ListProcesses(it) => reply(it, |it| Ok(job_processes::list(&it.0))),
            AnyRequest::Diagnose(it) => reply(it, |_| Ok(diagnose::diagnose(pool, &prober))),
            AnyRequest::Listen(it) => reply(it, |it| {
                network::listen(it.0, host).map_err(|error| HostFault::Other(error.to_string()))
            }),
            AnyRequest::Reach(it) => reply(it, |it| Ok(network::unreached(&it.0))),

            AnyRequest::FindCode(it) => reply(it, |it| Ok(synced::code::find(pool, &it.0, &mut self.draft)?)),
            AnyRequest::KeepCode(it) => {
                reply(it, |it| Ok(draft.map(|draft| draft.keep(pool, &it.0)).transpose()?))
            }
            AnyRequest::DropCode(it) => reply(it, |_| {
                drop(draft);
                Ok(())
            }),
            AnyRequest::MakeInbox(it) => {
                reply(it, |it| Ok(OsText::new(synced::results::make_inbox(pool, &it.0)?)))
            }
            AnyRequest::Reserve(it) => reply(it, |it| {
                Ok(synced::offer::make(pool, &for_start, it.payload, &it.start, self.standby.take())?)
            }),
            AnyRequest::Watch(it) => reply(it, |it| Ok(synced::watch::all(pool, &it.0)?)),
            AnyRequest::ListResults(it) => reply(it, |it| Ok(synced::results::list(pool, &it.0)?)),
            AnyRequest::Forget(it) => {
                reply(it, |it| Ok(synced::offer::forget(pool, &it.attempt, &it.token)?))
            }
            AnyRequest::ReadClock(it) => reply(it, |_| Ok(Timestamp::now())),
            AnyRequest::PruneCode(it) => reply(it, |it| Ok(synced::prune::prune(pool, &it)?)),
        }
    }

    fn survey(&mut self, pool: &Pool, prober: &Prober, request: Survey) -> Result<HostView, HostFault> {
        let (host, Survey { probe, workdir, newcomer, expects_start }) = (prober.host, request);
        if (expects_start || workdir.is_some())
            && let Some(risk) = logind::risk_on_host(pool, host)
        {
            return Err(HostFault::Logout(risk));
        }
        if expects_start && self.standby.is_none() {
            self.standby = Standby::new(pool, host);
        }
        workdir.iter().try_for_each(|workdir| workdir.check_here())?;
        let probed_at = Timestamp::now();
        let mut view = if probe { survey::of_gpus(pool, prober) } else { survey::of_cores(pool) }?;
        let seen = || LastProbe { probed_at, view: view.clone() };
        if probe && newcomer.is_some() {
            self.unrecorded = Some((host.into(), seen()));
        } else if probe && self.recorded_at.is_none_or(|at| at.elapsed() > RECORD_AGAIN) {
            self.recorded_at = Some(Instant::now());
            load_history::record(pool, host, &[seen()]);
        }
        if let Some((id, ticket)) = newcomer.map(|boxed| *boxed) {
            if view.cards.iter().any(|card| card.hold.is_none()) {
                load_history::add_advice(pool, host, &mut view);
            }
            gpudibs_queue::admit(pool, host, &mut view, id, ticket)?;
        }
        Ok(view)
    }

    fn attach(&mut self, pool: &Pool, Attach(id): &Attach) -> Result<(), HostFault> {
        let attempt = Attempt::open_mine(pool, id)?;
        self.attached =
            Some(attached::shell::connect(&attempt).with_path("reach the terminal of", attempt.dir.path())?);
        Ok(())
    }
}

/// Cancels each attempt in its own thread, since stopping a job without a supervisor may take its whole grace period.
fn cancel(pool: &Pool, Cancel(attempts): &Cancel) -> Result<(), HostFault> {
    std::thread::scope(|scope| {
        let cancel = |id| move || orphans::hasten_cancel(pool, &Attempt::open_mine(pool, id)?);
        let threads = Vec::from_iter(attempts.iter().map(|id| scope.spawn(cancel(id))));
        Ok(threads.into_iter().flat_map(|thread| thread.join()).collect::<gpudibs_pool::Result<()>>()?)
    })
}

//! Answering one launcher, over standard input and output.

use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use gpudibs_jobs::Attempt;
use gpudibs_pool::load_history::{self, LastProbe};
use gpudibs_pool::{Pool, Result, Timestamp, WithPath, fault};

use crate::probe::{Driver, Prober};
use crate::protocol::{self, Envelope, Reply, Request};
use crate::queue::{self, presence};
use crate::supervisor::Standby;
use crate::{bookings, checkup, logind, settle, supervisor, survey, sweep, sys, terminal, unshared};

/// In a session that keeps asking.
const RECORD_AGAIN: Duration = Duration::from_secs(30);

pub fn serve() -> io::Result<()> {
    sys::close_inherited();
    sys::allow_waiting();
    let (mut opened, mut session) = (None, Session::default());
    loop {
        let Some(Envelope { pool: path, pool_toml, host, request }) =
            protocol::receive(&mut io::stdin().lock())?
        else {
            break;
        };
        let open = || match &pool_toml {
            Some(pool_toml) => unshared::open(&path.to_string(), pool_toml),
            None => Pool::open(path.as_path()),
        };
        let reply = match opened.get_or_insert_with(open) {
            Ok(pool) => answer(pool, &host, request, &mut session)
                .unwrap_or_else(|error| Reply::Fault(error.to_string())),
            Err(error) => Reply::Fault(error.to_string()),
        };
        fault::point("reply", path.as_path());
        protocol::send(&mut io::stdout(), &reply)?;
        if let Some(socket) = session.terminal.take() {
            drop(session);
            return terminal::attach(socket);
        }
    }
    if let Some((Ok(pool), (host, probe))) = opened.zip(session.unrecorded) {
        load_history::record(&pool, &host, &probe);
    }
    Ok(())
}

/// What is kept from one request to the next.
#[derive(Default)]
struct Session {
    driver: Driver,
    standby: Option<Standby>,
    /// A launch does not wait for its probe to be written down.
    unrecorded: Option<(String, LastProbe)>,
    recorded_at: Option<Instant>,
    terminal: Option<UnixStream>,
    draft: Option<unshared::Draft>,
}

fn answer(pool: &Pool, host: &str, request: Request, session: &mut Session) -> Result<Reply> {
    let Session { driver, standby, .. } = session;
    let input = io::stdin();
    let prober = Prober { settings: &pool.settings.probe, host, caller: Some(input.as_fd()), driver };
    Ok(match request {
        Request::Survey { probe, workdir, newcomer, expects_start } => {
            if (expects_start || workdir.is_some())
                && let Err(why) = logind::check_host(pool, host)
            {
                return Ok(Reply::Fault(why));
            }
            if expects_start && standby.is_none() {
                *standby = Standby::new(pool, host);
            }
            if let Some(Err(why)) = workdir.map(|workdir| workdir.check_here()) {
                return Ok(Reply::NoWorkdir(why));
            }
            let probed_at = Timestamp::now();
            let view = if probe { survey::of_gpus(pool, &prober) } else { survey::of_cores(pool) };
            let mut view = match view {
                Ok(view) => view,
                Err(error) => return Ok(Reply::Fault(error.to_string())),
            };
            let seen = || LastProbe { probed_at, view: view.clone() };
            if probe && newcomer.is_some() {
                session.unrecorded = Some((host.into(), seen()));
            } else if probe && session.recorded_at.is_none_or(|at| at.elapsed() > RECORD_AGAIN) {
                session.recorded_at = Some(Instant::now());
                load_history::record(pool, host, &seen());
            }
            if let Some((id, ticket)) = newcomer.map(|boxed| *boxed) {
                if view.cards.iter().any(|card| card.hold.is_none()) {
                    load_history::add_advice(pool, host, &mut view);
                }
                queue::admit(pool, host, &mut view, id, ticket)?;
            }
            Reply::View(view)
        }
        Request::HandOver(attempts) => presence::hand_over(pool, host, &attempts).map(|()| Reply::Done)?,
        Request::Start(start) => {
            Reply::Start(supervisor::start(pool, &Prober { caller: None, ..prober }, &start, standby.take()))
        }
        Request::Cancel(attempts) => {
            // Side by side, since a job without its supervisor takes its whole grace period here.
            std::thread::scope(|scope| {
                let cancel = |id| move || settle::hasten_cancel(pool, &Attempt::open_mine(pool, id)?);
                let threads: Vec<_> = attempts.iter().map(|id| scope.spawn(cancel(id))).collect();
                threads.into_iter().flat_map(|thread| thread.join()).collect::<Result<()>>()
            })?;
            Reply::Done
        }
        Request::Settle { attempts, revive } => {
            Reply::Swept(sweep::settle_all(pool, host, &attempts, revive))
        }
        Request::Sweep(request) => Reply::Swept(sweep::sweep(pool, &prober, &request)?),
        Request::Book(booking, gpus) => Reply::Book(bookings::book(pool, &booking, &gpus)?),
        Request::Unbook(booking) => bookings::unbook(pool, &booking).map(|()| Reply::Done)?,
        Request::Attach(id) => {
            let attempt = Attempt::open_mine(pool, &id)?;
            session.terminal =
                Some(terminal::connect(&attempt).with_path("reach the terminal of", attempt.dir.path())?);
            Reply::Done
        }
        Request::Unshared(errand) => {
            let prober = Prober { caller: None, ..prober };
            Reply::Unshared(unshared::answer(pool, &prober, *errand, standby, &mut session.draft)?)
        }
        Request::Checkup => Reply::Checkup(checkup::checkup(pool, &prober)),
    })
}

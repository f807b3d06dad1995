//! Answering one launcher, over standard input and output.

use std::io;
use std::os::fd::AsFd;

use gpudibs_jobs::Attempt;
use gpudibs_pool::{Pool, Result, fault};

use crate::probe::{Driver, Prober};
use crate::protocol::{self, Envelope, Reply, Request};
use crate::queue::{self, presence};
use crate::supervisor::Standby;
use crate::{checkup, settle, supervisor, survey, sweep, sys};

pub fn serve() -> io::Result<()> {
    sys::close_inherited();
    sys::allow_waiting();
    let (mut opened, driver, mut standby) = (None, Driver::default(), None);
    while let Some(envelope) = protocol::receive::<Envelope>(&mut io::stdin().lock())? {
        let reply = match opened.get_or_insert_with(|| Pool::open(envelope.pool.as_path())) {
            Ok(pool) => answer(pool, &envelope.host, envelope.request, &driver, &mut standby)
                .unwrap_or_else(|error| Reply::Fault(error.to_string())),
            Err(error) => Reply::Fault(error.to_string()),
        };
        fault::point("reply", envelope.pool.as_path());
        protocol::send(&mut io::stdout(), &reply)?;
    }
    Ok(())
}

fn answer(
    pool: &Pool,
    host: &str,
    request: Request,
    driver: &Driver,
    standby: &mut Option<Standby>,
) -> Result<Reply> {
    let input = io::stdin();
    let prober = Prober { settings: &pool.settings.probe, host, caller: Some(input.as_fd()), driver };
    Ok(match request {
        Request::Survey { probe, workdir, newcomer, expects_start } => {
            if expects_start && standby.is_none() {
                *standby = Standby::new(pool, host);
            }
            if let Some(Err(why)) = workdir.map(|workdir| workdir.check_here()) {
                return Ok(Reply::NoWorkdir(why));
            }
            let view = if probe { survey::of_gpus(pool, &prober) } else { survey::of_cores(pool) };
            let mut view = match view {
                Ok(view) => view,
                Err(error) => return Ok(Reply::Fault(error.to_string())),
            };
            if let Some((id, ticket)) = newcomer.map(|boxed| *boxed) {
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
        Request::Checkup => Reply::Checkup(checkup::checkup(pool, &prober)),
    })
}

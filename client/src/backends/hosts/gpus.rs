//! The hosts' cards, once for `gpus` and again and again for `top`.

use std::time::{Duration, Instant};

use gpudibs_policy::{Needs, Sample};
use gpudibs_pool::{Hints, Host, Timestamp, load_history};
use gpudibs_protocol::Survey;

use super::drivers::{Drivers, take_answers};
use super::ssh::HostError;
use super::survey::{cached, survey_hosts};
use crate::backend::{GpuUpdate, GpuWatch, HostReport, Loads, OnGpuUpdate};
use crate::context::Context;
use crate::failure::Result;

/// How long a host that does not answer is left alone.
const BACKOFF: Duration = Duration::from_secs(20);

pub fn list(context: &Context, needs: &Needs, is_cached: bool) -> Result<Vec<HostReport>> {
    let pool = &context.pool;

    let hosts: &[Host] =
        &Vec::from_iter(context.hosts()?.iter().filter(|host| needs.allows_host(&host.name)).cloned());
    let (seen, hints): (Vec<_>, _) = if is_cached {
        let seen = cached(pool, hosts)?.into_iter().map(|seen| seen.ok_or("not probed yet".into()));
        (seen.collect(), Hints::load(pool))
    } else {
        let (now, (views, hints)) = (Timestamp::now(), survey_hosts(context, hosts.to_vec())?);
        let seen =
            views.into_iter().map(|(_, view)| view.map(|view| (view, now)).map_err(|why| why.to_string()));
        (seen.collect(), hints)
    };
    let rules = hints.rules(&pool.settings);
    Ok(hosts.iter().zip(seen).map(|(host, seen)| HostReport::new(pool, host, seen, &rules)).collect())
}

pub fn watch(context: &Context, needs: &Needs, interval: Duration) -> Result<GpuWatch> {
    let hosts = Vec::from_iter(context.hosts()?.iter().filter(|host| needs.allows_host(&host.name)).cloned());
    // A missing helper is to fail the call, and not each update.
    context.helper()?;
    let (context, names) = (context.clone(), hosts.iter().map(|host| host.name.clone()).collect());
    let run = move |on_update: OnGpuUpdate| {
        if let Err(failure) = keep_asking(&context, &hosts, interval, on_update) {
            on_update(Err(failure));
        }
    };
    Ok(GpuWatch { hosts: names, interval, run: Box::new(run) })
}

/// Each host is asked in the one session that it has.
fn keep_asking(context: &Context, hosts: &[Host], interval: Duration, on_update: OnGpuUpdate) -> Result<()> {
    let (pool, mut drivers, mut surveys) = (&context.pool, Drivers::new(context)?, Vec::new());
    let rules = Hints::load(pool).rules(&pool.settings);
    // When each host may be asked next: not while it owes an answer, and never after a refused login.
    let mut due = vec![Some(Instant::now()); hosts.len()];
    let mut is_new = vec![true; hosts.len()];
    loop {
        let began = Instant::now();
        for (at, host) in hosts.iter().enumerate() {
            if due[at].take_if(|due| *due <= began).is_some() {
                surveys.push((at, drivers.of(host).survey(Survey::of_gpus())));
            }
        }
        while let Some(left) = interval.checked_sub(began.elapsed()) {
            drivers.wait(left);
            for (at, view) in take_answers(&mut surveys) {
                let now = Timestamp::now();
                due[at] = match &view {
                    Err(HostError::LoginRefused(_)) => None,
                    Ok(_) | Err(HostError::Dropped(_) | HostError::Helper(_) | HostError::Fault(_)) => {
                        Some(began)
                    }
                    Err(_) => Some(Instant::now() + BACKOFF),
                };
                let mut loads = if std::mem::take(&mut is_new[at]) {
                    recorded(context, &hosts[at].name, now)
                } else {
                    Loads::new()
                };
                for card in view.iter().flat_map(|view| &view.cards) {
                    let sample = Sample::of(card).map(|sample| (now.minute(), sample.tenths));
                    loads.entry(card.gpu.uuid.clone()).or_default().extend(sample);
                }
                let report = HostReport::new(pool, &hosts[at], view.map(|view| (view, now)), &rules);
                if !on_update(Ok(GpuUpdate { report, loads })) {
                    return Ok(());
                }
            }
        }
    }
}

fn recorded(context: &Context, host: &str, now: Timestamp) -> Loads {
    let minutes = now.minute() - GpuUpdate::MINUTES..now.minute();
    let by_minute = |samples: Vec<Option<Sample>>| {
        minutes.clone().zip(samples).filter_map(|(minute, sample)| Some((minute, sample?.tenths))).collect()
    };
    let cards = load_history::read(&context.pool, host, minutes.clone());
    cards.into_iter().map(|(uuid, samples)| (uuid, by_minute(samples))).collect()
}

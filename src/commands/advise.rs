//! `gpudibs advise`

use std::time::Duration;

use gpudibs_client::backend::{HostFailure, Ranked};
use gpudibs_client::failure::{Kind, Result};
use gpudibs_client::reasons;
use gpudibs_policy::{Advice, Gpu, gigabytes};
use gpudibs_pool::duration;
use schemars::JsonSchema;
use serde::Serialize;

use crate::options::GpuArgs;
use crate::output::{self, FAINT, GOOD, PLAIN};
use crate::render::table::{Table, cell, styled};
use crate::session::Session;

#[derive(clap::Args)]
pub struct Args {
    /// The job's time limit, which decides whether a booking is in its way
    #[arg(long, value_name = "DURATION", value_parser = duration::parse_positive)]
    time: Option<Duration>,
    #[command(flatten)]
    gpus: GpuArgs,
}

#[derive(Serialize, JsonSchema)]
struct CardReport<'a> {
    /// `None` for a card that cannot be had.
    rank: Option<usize>,
    chosen: bool,
    host: &'a str,
    #[serde(flatten)]
    gpu: &'a Gpu,
    free: bool,
    reason: &'a Option<String>,
    recent_average: Option<u8>,
    busy_fraction: Option<f64>,
    predicted_load: Option<u8>,
    score: Option<u8>,
}

#[derive(Serialize, JsonSchema)]
pub struct AdviceObject<'a> {
    gpus: &'a [CardReport<'a>],
    errors: Vec<HostFailure>,
    /// What the pool's allocator has said.
    allocator: Option<&'a str>,
}

pub fn run(session: &Session, args: &Args) -> Result<u8> {
    let ranking = session.rank(&args.gpus.clone().into(), args.time)?;
    let is_chosen = |it: &Ranked| {
        ranking
            .choice
            .as_ref()
            .is_ok_and(|(host, offer)| *host == it.host && offer.gpus.contains(&it.card.gpu))
    };
    let reports: Vec<CardReport> = (ranking.cards.iter().zip(1..))
        .map(|(it, rank)| CardReport {
            rank: it.obstacle.is_none().then_some(rank),
            chosen: is_chosen(it),
            host: &it.host,
            gpu: &it.card.gpu,
            free: it.obstacle.is_none(),
            reason: &it.obstacle,
            recent_average: it.card.advice.map(|advice| advice.average),
            busy_fraction: it.card.advice.map(|advice| f64::from(advice.busy) / 100.0),
            predicted_load: it.card.advice.map(|advice| advice.predicted),
            score: it.card.advice.map(|advice| advice.score),
        })
        .collect();
    if session.json {
        let errors: Vec<_> = ranking
            .unheard
            .iter()
            .map(|(host, error)| HostFailure { host: host.clone(), error: error.clone() })
            .collect();
        output::json(&AdviceObject { gpus: &reports, errors, allocator: ranking.allocator.as_deref() })?;
    } else {
        table(&reports).print()?;
        reasons::by_host(ranking.unheard.clone()).iter().try_for_each(output::line)?;
        ranking.allocator.iter().try_for_each(output::line)?;
        output::line(format!(
            "* would be chosen. AVERAGE is the load, and BUSY the use outside gpudibs, over {} hours.",
            Advice::MINUTES / 60
        ))?;
    }
    match ranking.choice {
        Err(failure) if failure.kind == Kind::NoGpuNow => {
            output::say(format!("the job would queue: {}", failure.message))
        }
        other => drop(other?),
    }
    Ok(0)
}

fn table(reports: &[CardReport]) -> Table {
    let mut table =
        Table::new(&["#", "GPU", "MODEL", "FREE", "LOAD", "AVERAGE", "BUSY", "PREDICTED", "SCORE", "STATE"]);
    let percent = |number: Option<u8>| cell(number.map_or("?".into(), |number| format!("{number}%")));
    for it in reports {
        let rank = it.rank.map_or("-".into(), |rank| format!("{rank}{}", if it.chosen { "*" } else { "" }));
        table.row([
            styled(if it.chosen { GOOD } else { PLAIN }, rank),
            cell(format!("{}:{}", it.host, it.gpu.label())),
            cell(it.gpu.model()),
            cell(it.gpu.memory_free_mb.map_or("?".into(), gigabytes)),
            percent(it.gpu.utilization_gpu.map(|load| load.min(100) as u8)),
            percent(it.recent_average),
            percent(it.busy_fraction.map(|fraction| (fraction * 100.0).round() as u8)),
            percent(it.predicted_load),
            cell(it.score.map_or("?".into(), |score| score.to_string())),
            styled(if it.free { GOOD } else { FAINT }, it.reason.as_deref().unwrap_or("free")),
        ]);
    }
    table
}

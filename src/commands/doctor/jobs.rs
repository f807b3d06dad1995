//! `doctor --jobs`: a real job on each free card, through the usual lock and launch.

use std::time::{Duration, Instant};

use clap::{Args, FromArgMatches};
use gpudibs_jobs::Stream;
use gpudibs_policy::{Card, Criteria, HostView, Needs};
use gpudibs_pool::hosts::Host;
use gpudibs_pool::{duration, text};
use gpudibs_remote::cuda_check;
use gpudibs_remote::protocol::{Reply, Request};

use super::Level;
use super::findings::Findings;
use crate::commands::cancel;
use crate::context::Context;
use crate::failure::{Failure, Kind, Result};
use crate::follow::Follower;
use crate::job::Job;
use crate::publish::Patience;
use crate::request::{Options, Resolver};
use crate::ssh::Trouble;
use crate::{interrupt, launch, runners, sessions};

/// For the job to load CUDA, and for the probe to show a change.
const PATIENCE: Duration = Duration::from_secs(60);
const PAUSE: Duration = Duration::from_millis(200);

pub fn check(context: &Context, host: &Host, findings: &mut Findings) -> Result<()> {
    findings.host = Some(host.name.clone());
    // The other checks tell of a host that does not answer.
    let Ok(view) = survey(context, host) else { return Ok(()) };
    let (began, needs) = (Instant::now(), Needs { min_free_mem_mb: Some(0), ..Needs::default() });
    let view = survey(context, host).unwrap_or(view);
    findings.ok(
        "jobs",
        format!(
            "a probe takes {}, with the way there",
            duration::format(began.elapsed().max(Duration::from_millis(1)))
        ),
    );
    let is_free = |card: &Card| card.obstacle(Criteria::new(&needs, &context.pool.settings.select)).is_none();
    for card in view.cards.iter().filter(|card| !view.has_slices_of(&card.gpu)) {
        let name = format!("GPU {}", card.gpu.label());
        match is_free(card).then(|| prove(context, host, card, is_free)) {
            Some(Ok(())) => findings.ok("jobs", format!("{name} ran a CUDA job")),
            Some(Err(failure)) if failure.kind == Kind::Interrupted => return Err(failure),
            Some(Err(failure)) if failure.kind != Kind::NoGpuNow => findings.problem(
                Level::Fault,
                "jobs",
                format!("{name}: {}", failure.message),
                "until its driver is mended, list the card under exclude_gpus for this host in pool.toml",
            ),
            _ => findings.problem(
                Level::Warning,
                "jobs",
                format!("{name} is not free, and was not tried"),
                "run this again when it is",
            ),
        }
    }
    Ok(())
}

fn prove(context: &Context, host: &Host, card: &Card, is_free: impl Fn(&Card) -> bool) -> Result<()> {
    let mut follower = Follower::new(start(context, host, card)?, None)?;
    let await_card = |fault: &str, condition: &dyn Fn(&Card) -> bool| {
        await_that(fault, || {
            Ok(survey(context, host)?.cards.iter().any(|now| now.gpu.uuid == card.gpu.uuid && condition(now)))
        })
    };
    let is_ready = || {
        if follower.catch_up()? {
            let why = text::last_line(&follower.job.attempt.tail(Stream::Stderr));
            return Err(Failure::failed(why.unwrap_or_else(|| follower.job.summary())));
        }
        Ok(text::last_line(&follower.job.attempt.tail(Stream::Stdout))
            .is_some_and(|line| line == cuda_check::READY))
    };
    let outcome = await_that("CUDA has not started", is_ready).and_then(|()| {
        await_card("the probe does not see the job on its card", &|now| now.gpu.compute_processes() > 0)
    });
    cancel::cancel(context, &mut [follower.job.reopened()?])?;
    outcome.and_then(|()| await_card("the card is not free after the cancel", &is_free))
}

fn start(context: &Context, host: &Host, card: &Card) -> Result<Job> {
    // On any host, the job's supervisor is the helper, and the parent of `launch.sh`.
    let text = format!(
        "read -r _ _ _ supervisor _ </proc/$PPID/stat; exec /proc/$supervisor/exe {} {}",
        cuda_check::VERB,
        card.gpu.uuid
    );
    // A host without the shared disk is sent the workdir.
    let empty = context.pool.my_folder("doctor")?;
    let time = context.pool.settings.limits.max_time.unwrap_or(Duration::MAX).min(PATIENCE * 5);
    let words = [
        format!("--cmd={text}"),
        format!("--host={}", host.name),
        format!("--gpu-ids={}", card.gpu.index),
        format!("--workdir={}", empty.path().display()),
        format!("--time={}", duration::format_exactly(time)),
        "--name=doctor".into(),
        "--min-free-mem-gb=0".into(),
        "--on-end=".into(),
    ];
    let parsed =
        Options::augment_args(clap::Command::new("job")).no_binary_name(true).try_get_matches_from(words);
    let options = parsed
        .and_then(|matches| Options::from_arg_matches(&matches))
        .map_err(|error| Failure::failed(error.to_string()))?;
    let (mut spec, environment) = options.resolve(&mut Resolver::new(context), &Vec::new())?;
    // The slices of a card share its index.
    spec.needs.visible = vec![card.gpu.uuid.clone()];
    runners::replace_outdated(context)?;
    launch::launch(context, &spec, &environment, Patience::Refuse)
}

fn survey(context: &Context, host: &Host) -> Result<HostView> {
    let request = Request::Survey { probe: true, workdir: None, newcomer: None, expects_start: false };
    match sessions::ask_all(context, vec![(host.clone(), request)])?.pop() {
        Some((_, Ok(Reply::View(view)))) => Ok(view),
        other => Err(Failure::failed(
            other.and_then(|(_, answer)| answer.err()).unwrap_or(Trouble::OffTopic).to_string(),
        )),
    }
}

fn await_that(fault: &str, mut condition: impl FnMut() -> Result<bool>) -> Result<()> {
    let began = Instant::now();
    while !condition()? {
        if interrupt::is_pressed() {
            return Err(Failure::new(Kind::Interrupted, "interrupted"));
        } else if began.elapsed() > PATIENCE {
            return Err(Failure::failed(format!("{fault}, after {}", duration::format(PATIENCE))));
        }
        std::thread::sleep(PAUSE);
    }
    Ok(())
}

//! `doctor --jobs`: a real job on each free card, through the usual lock and launch.

use std::time::{Duration, Instant};

use gpudibs_jobs::Stream;
use gpudibs_policy::{Card, Criteria, Needs, Vendor, Wanted};
use gpudibs_pool::hosts::Host;
use gpudibs_pool::{duration, text};
use gpudibs_process::roles;
use gpudibs_protocol::{GPU_IS_READY, NO_HIP};

use crate::backend::{Findings, Level};
use crate::client::Client;
use crate::failure::{Failure, Kind, Result};
use crate::follow::Follower;
use crate::job::Job;
use crate::publish::QueueMode;
use crate::request::{GpuOptions, JobRequest};
use crate::resolve::Resolver;

/// For the job to load CUDA or HIP, and for the probe to show a change.
const PATIENCE: Duration = Duration::from_secs(60);
const PAUSE: Duration = Duration::from_millis(200);

pub fn check(client: &Client, host: &Host, findings: &mut Findings) -> Result<()> {
    findings.host = Some(host.name.clone());
    // The other checks tell of a host that does not answer.
    let Ok(view) = client.backend.probe(host) else { return Ok(()) };
    let (began, needs) = (Instant::now(), Needs { min_free_mem_mb: Some(0), ..Needs::on_any_hardware() });
    let view = client.backend.probe(host).unwrap_or(view);
    findings.ok(
        "jobs",
        format!(
            "a probe takes {}, with the way there",
            duration::format(began.elapsed().max(Duration::from_millis(1)))
        ),
    );
    let is_free = |card: &Card| card.obstacle(Criteria::new(&needs, &client.pool.settings.select)).is_none();
    for card in view.cards.iter().filter(|card| !view.has_slices_of(&card.gpu) && !card.gpu.integrated) {
        let name = format!("GPU {}", card.gpu.label());
        match is_free(card).then(|| prove(client, host, card, is_free)) {
            Some(Ok(Proof::Ran)) => findings.ok("jobs", format!("{name} ran a {} job", runtime_of(card))),
            Some(Ok(Proof::NoHip)) => findings.problem(
                Level::Warning,
                "jobs",
                format!("{name} was not tried, since libamdhip64.so was not found"),
                "install ROCm on the host, or put the folder of your environment's copy on LD_LIBRARY_PATH",
            ),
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

enum Proof {
    Ran,
    NoHip,
}

fn runtime_of(card: &Card) -> &'static str {
    match card.gpu.vendor {
        Vendor::Nvidia => "CUDA",
        Vendor::Amd => "HIP",
    }
}

fn prove(client: &Client, host: &Host, card: &Card, is_free: impl Fn(&Card) -> bool) -> Result<Proof> {
    let mut follower = Follower::new(client, start(client, host, card)?, None)?;
    let await_card = |fault: &str, condition: &dyn Fn(&Card) -> bool| {
        await_that(client, fault, || {
            Ok(client
                .backend
                .probe(host)?
                .cards
                .iter()
                .any(|now| now.gpu.uuid == card.gpu.uuid && condition(now)))
        })
    };
    let mut said = String::new();
    let is_ready = || {
        if follower.catch_up()? {
            let why = text::last_line(&follower.job.attempt.tail(Stream::Stderr));
            return Err(Failure::failed(why.unwrap_or_else(|| follower.job.summary())));
        }
        said = text::last_line(&follower.job.attempt.tail(Stream::Stdout)).unwrap_or_default();
        Ok([GPU_IS_READY, NO_HIP].contains(&said.as_str()))
    };
    let outcome =
        await_that(client, &format!("{} has not started", runtime_of(card)), is_ready).and_then(|()| {
            if said == NO_HIP {
                return Ok(Proof::NoHip);
            }
            await_card("the probe does not see the job on its card", &|now| now.gpu.compute_processes() > 0)
                .map(|()| Proof::Ran)
        });
    client.cancel(&mut [follower.job.reopened()?])?;
    let proof = outcome?;
    await_card("the card is not free after the cancel", &is_free).map(|()| proof)
}

fn start(client: &Client, host: &Host, card: &Card) -> Result<Job> {
    let address = card.gpu.pci_path.as_deref().and_then(|path| path.rsplit('/').next()?.split('.').next());
    let (role, locked) = match card.gpu.vendor {
        Vendor::Nvidia => (roles::CHECK_CUDA, card.gpu.uuid.as_str()),
        Vendor::Amd => (roles::CHECK_HIP, address.unwrap_or_default()),
    };
    // On any host, the job's supervisor is the helper, and the parent of `launch.sh`.
    let text = format!(
        "read -r _ _ _ supervisor _ </proc/$PPID/stat; exec /proc/$supervisor/exe {role} {}",
        text::decode(&text::quote(locked))
    );
    // A host without the shared disk is sent the workdir.
    let empty = client.pool.my_folder("doctor")?;
    let time = client.pool.settings.limits.max_time.unwrap_or(Duration::MAX).min(PATIENCE * 5);
    let request = JobRequest {
        name: Some("doctor".into()),
        workdir: Some(empty.path().into()),
        time: Some(time),
        gpus: GpuOptions {
            host: vec![host.name.clone()],
            gpu_ids: vec![card.gpu.index],
            min_free_mem_mb: Some(0),
            vendor: Some(Wanted::Any),
            arch: Some(Wanted::Any),
            ..GpuOptions::default()
        },
        ..JobRequest::shell(text)
    };
    let (mut spec, environment) = request.resolve(&mut Resolver::new(client), &Vec::new())?;
    // The slices of a card share its index.
    spec.needs.visible = vec![card.gpu.uuid.clone()];
    client.backend.prepare_to_submit()?;
    client.backend.submit(&spec, &environment, QueueMode::Refuse)
}

fn await_that(client: &Client, fault: &str, mut condition: impl FnMut() -> Result<bool>) -> Result<()> {
    let began = Instant::now();
    while !condition()? {
        if client.is_interrupted() {
            return Err(Failure::interrupted());
        } else if began.elapsed() > PATIENCE {
            return Err(Failure::failed(format!("{fault}, after {}", duration::format(PATIENCE))));
        }
        std::thread::sleep(PAUSE);
    }
    Ok(())
}

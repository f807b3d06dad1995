//! Reading the GPUs through `nvidia-smi -q -x`.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::OnceLock;

use gpudibs_policy::Version;
use gpudibs_pool::text;

use super::error::DriverError;
use super::reading::{Reading, Readings, fault};
use super::xml;

/// nvidia-smi's exit codes.
const NO_SUCH_CARD: [i32; 2] = [2, 6];
const DRIVER_NOT_LOADED: i32 = 9;
const CORRUPT_INFOROM: i32 = 14;
const FELL_OFF_THE_BUS: i32 = 15;
const VERSION_MISMATCH: i32 = 18;
/// How many cards are tried one by one.
const MOST_CARDS: u32 = 16;

struct Failure {
    code: Option<i32>,
    message: String,
}

pub fn find() -> Option<PathBuf> {
    which::which("nvidia-smi").or_else(|_| which::which("/usr/bin/nvidia-smi")).ok()
}

pub fn read(program: &Path) -> Result<Readings, DriverError> {
    let mut readings = read_cards(program)?;
    if readings.cards.iter().any(|card| !card.slices.is_empty()) {
        name_slices(&mut readings, &listing(program, &["-L"]));
    }
    // They do not change, and the XML lacks them.
    static CAPABILITIES: OnceLock<HashMap<String, Version>> = OnceLock::new();
    let capabilities = CAPABILITIES.get_or_init(|| compute_capabilities(program));
    for Reading { gpu, .. } in &mut readings.cards {
        gpu.compute_capability = capabilities.get(&gpu.uuid).copied();
    }
    Ok(readings)
}

/// By UUID. Drivers before 510 do not tell.
fn compute_capabilities(program: &Path) -> HashMap<String, Version> {
    let entry = |line: &str| {
        let (uuid, version) = line.split_once(',')?;
        Some((uuid.into(), version.parse().ok()?))
    };
    listing(program, &["--query-gpu=uuid,compute_cap", "--format=csv,noheader"])
        .lines()
        .filter_map(entry)
        .collect()
}

/// What the program prints, or nothing if it cannot be run.
fn listing(program: &Path, arguments: &[&str]) -> String {
    let output = Command::new(program).args(arguments).stdin(Stdio::null()).output();
    text::decode(&output.map(|output| output.stdout).unwrap_or_default()).to_string()
}

/// After each line `GPU 0: … (UUID: GPU-…)` come its `  MIG 1g.10gb  Device  0: (UUID: MIG-…)`.
fn name_slices(readings: &mut Readings, listing: &str) {
    let mut card = None;
    for line in listing.lines() {
        let Some((about, uuid)) = line.trim_end().trim_end_matches(')').rsplit_once("(UUID: ") else {
            continue;
        };
        let ["MIG", profile, "Device", number] = about.split_whitespace().collect::<Vec<_>>()[..] else {
            card = readings.cards.iter().position(|card| card.gpu.uuid == uuid);
            continue;
        };
        let slices =
            card.and_then(|at| readings.cards.get_mut(at)).into_iter().flat_map(|card| &mut card.slices);
        for Reading { gpu, .. } in
            slices.filter(|it| it.gpu.slice == number.trim_end_matches(':').parse().ok())
        {
            (gpu.uuid, gpu.name) = (uuid.into(), gpu.name.take().map(|name| format!("{name} MIG {profile}")));
        }
    }
}

fn read_cards(program: &Path) -> Result<Readings, DriverError> {
    match query(program, None) {
        Ok(readings) => Ok(readings),
        Err(Failure { code: Some(VERSION_MISMATCH), .. }) => Err(DriverError::Mismatch),
        Err(Failure { code: Some(DRIVER_NOT_LOADED), .. }) => Err(DriverError::NotLoaded),
        Err(failure) => one_by_one(program).ok_or(DriverError::Smi(failure.message)),
    }
}

/// One failed card can fail the whole query, and must not hide its neighbours.
fn one_by_one(program: &Path) -> Option<Readings> {
    let mut answers: Vec<_> = (0..MOST_CARDS).map(|index| query(program, Some(index))).collect();
    while answers
        .pop_if(|last| {
            last.as_ref().is_err_and(|failure| failure.code.is_some_and(|code| NO_SUCH_CARD.contains(&code)))
        })
        .is_some()
    {}
    let first = answers.iter().flatten().next()?;
    let (driver_version, cuda_version) = (first.driver_version.clone(), first.cuda_version);
    let card = |(index, answer): (u32, Result<Readings, Failure>)| match answer {
        Ok(mut one) => {
            let mut card = one.cards.pop()?;
            card.gpu.index = index;
            Some(card)
        }
        Err(failure) if failure.code == Some(FELL_OFF_THE_BUS) => {
            Some(Reading::failed(index, fault::LOST.into()))
        }
        Err(failure) => Some(Reading::failed(index, failure.message)),
    };
    Some(Readings {
        driver_version,
        cuda_version,
        cards: (0..).zip(answers).filter_map(card).collect(),
        incomplete: true,
    })
}

fn query(program: &Path, card: Option<u32>) -> Result<Readings, Failure> {
    let mut command = Command::new(program);
    command
        .args(["-q", "-x"])
        .args(card.iter().flat_map(|index| ["-i".into(), index.to_string()]))
        .stdin(Stdio::null());
    let output = command.output().map_err(|error| Failure { code: None, message: error.to_string() })?;
    let code = output.status.code();
    if matches!(code, Some(0 | CORRUPT_INFOROM)) {
        return xml::parse(&output.stdout).map_err(|why| Failure { code, message: why.to_string() });
    }
    // It prints its errors on standard output.
    let message = text::last_line(&output.stdout).or_else(|| text::last_line(&output.stderr));
    Err(Failure { code, message: message.unwrap_or_else(|| output.status.to_string()) })
}

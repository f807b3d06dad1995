//! Reading the GPUs through NVML, loaded at run time as `libnvidia-ml.so.1`.

use std::sync::OnceLock;
use std::time::{Duration, Instant};

use gpudibs_policy::{Gpu, Version};
use nvml_wrapper::enum_wrappers::device::{ComputeMode, TemperatureSensor};
use nvml_wrapper::enums::device::{SampleValue, UsedGpuMemory};
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::struct_wrappers::device::ProcessInfo;
use nvml_wrapper::structs::device::FieldId;
use nvml_wrapper::sys_exports::field_id::{
    NVML_FI_DEV_GET_GPU_RECOVERY_ACTION, NVML_FI_DEV_REMAPPED_FAILURE,
};
use nvml_wrapper::{Device, Nvml};

use super::reading::{Kind, Reading, Readings, SeenProcess, fault};
use super::topology;

const WAKING: Duration = Duration::from_secs(3);

#[derive(Clone)]
pub enum Unfit {
    Absent,
    Mismatch,
    Other(String),
}

fn unfit(error: NvmlError) -> Unfit {
    match error {
        NvmlError::LibloadingError(_) | NvmlError::LibraryNotFound => Unfit::Absent,
        NvmlError::LibRmVersionMismatch => Unfit::Mismatch,
        other => Unfit::Other(format!("NVML failed: {other}")),
    }
}

/// Without persistence mode, a card with ECC clears its memory as the driver opens, which reads as load. So this
/// waits for the load on an empty card to pass. One that is wedged keeps it.
pub fn open() -> Result<Nvml, Unfit> {
    let (nvml, began) = (Nvml::init().map_err(unfit)?, Instant::now());
    let is_waking = |index: u32| {
        let Ok(device) = nvml.device_by_index(index) else { return false };
        device.utilization_rates().is_ok_and(|rates| rates.gpu > 0)
            && !device.is_in_persistent_mode().unwrap_or(false)
            && device.running_compute_processes().is_ok_and(|processes| processes.is_empty())
            && device.running_graphics_processes().is_ok_and(|processes| processes.is_empty())
    };
    while began.elapsed() < WAKING && (0..nvml.device_count().unwrap_or(0)).any(is_waking) {
        std::thread::sleep(Duration::from_millis(100));
    }
    Ok(nvml)
}

pub fn read(nvml: &Nvml) -> Result<Readings, Unfit> {
    let version = nvml.sys_driver_version().map_err(unfit)?;
    if garbles_processes(&version) {
        return Err(Unfit::Other(format!("the NVML of driver {version} misreports processes")));
    }
    let mut cards = Vec::new();
    for index in 0..nvml.device_count().map_err(unfit)? {
        cards.push(match nvml.device_by_index(index) {
            Ok(device) => read_card(index, &device)
                .map_err(|_| Unfit::Other(format!("the NVML of driver {version} is too old")))?,
            Err(error) => Reading::failed(index, describe(&error)),
        });
    }
    // Reading the NVLinks takes many calls and they do not change, so they are read once.
    static LINKS: OnceLock<Vec<Vec<usize>>> = OnceLock::new();
    let uuids: Vec<String> = cards.iter().map(|card| card.gpu.uuid.clone()).collect();
    for (card, peers) in cards.iter_mut().zip(LINKS.get_or_init(|| nvlinks(nvml, uuids.len()))) {
        card.gpu.nvlinks = peers.iter().filter_map(|&peer| uuids.get(peer).cloned()).collect();
    }
    let cuda_version = nvml.sys_cuda_driver_version().ok().map(|number| number as u32);
    let cuda_version = cuda_version.map(|number| Version { major: number / 1000, minor: number % 1000 / 10 });
    Ok(Readings { driver_version: Some(version), cuda_version, cards, incomplete: false })
}

/// For each card, those that it is joined to, directly or through a switch.
fn nvlinks(nvml: &Nvml, cards: usize) -> Vec<Vec<usize>> {
    const MOST_LINKS: u32 = 18;
    let ends = |index: usize| {
        let device = nvml.device_by_index(index as u32).ok()?;
        let links = (0..MOST_LINKS).map(|link| device.link_wrapper_for(link));
        let active =
            links.map_while(|link| Some((link.is_active().ok()?, link))).filter(|(is_active, _)| *is_active);
        let far: Vec<_> = active.map(|(_, link)| link.remote_pci_info().ok().map(|far| far.bus_id)).collect();
        Some((device.pci_info().ok()?.bus_id, far))
    };
    let ends: Vec<(String, Vec<Option<String>>)> =
        (0..cards).map(|index| ends(index).unwrap_or_default()).collect();
    let is_card = |far: &Option<String>| ends.iter().any(|(own, _)| Some(own) == far.as_ref());
    let has_switch = |at: usize| ends[at].1.iter().any(|far| !is_card(far));
    let are_joined =
        |a: usize, b: usize| ends[a].1.contains(&Some(ends[b].0.clone())) || (has_switch(a) && has_switch(b));
    (0..cards).map(|a| (0..cards).filter(|&b| a != b && are_joined(a, b)).collect()).collect()
}

fn garbles_processes(version: &str) -> bool {
    let mut numbers = version.split('.').map(|number| number.parse::<u32>().ok());
    numbers.next() == Some(Some(535)) && numbers.next().flatten().is_some_and(|minor| minor < 104)
}

/// Fails only if the library lacks a function. A problem with the card itself goes into its `fault` field.
fn read_card(index: u32, device: &Device) -> Result<Reading, NvmlError> {
    let mut broken = None;
    let uuid = figure(device.uuid(), &mut broken)?.unwrap_or_default();
    let memory = figure(device.memory_info(), &mut broken)?;
    let compute = figure(device.running_compute_processes(), &mut broken)?;
    let graphics = figure(device.running_graphics_processes(), &mut broken)?.unwrap_or_default();
    let mig = !uuid.starts_with("MIG-") && device.mig_mode().is_ok_and(|mode| mode.current == 1);
    let gpu = Gpu {
        index,
        uuid,
        name: device.name().ok(),
        compute_capability: device
            .cuda_compute_capability()
            .ok()
            .map(|it| Version { major: it.major as u32, minor: it.minor as u32 }),
        memory_total_mb: memory.as_ref().map(|memory| memory.total >> 20),
        memory_used_mb: memory.as_ref().map(|memory| memory.used >> 20),
        memory_free_mb: memory.as_ref().map(|memory| memory.free >> 20),
        memory_reserved_mb: memory.as_ref().map(|memory| memory.reserved >> 20),
        utilization_gpu: device.utilization_rates().ok().map(|rates| rates.gpu.into()),
        temperature_c: device.temperature(TemperatureSensor::Gpu).ok().map(Into::into),
        fault: broken.or_else(|| health(device)),
        mig,
        exclusive_process: matches!(device.compute_mode(), Ok(ComputeMode::ExclusiveProcess)),
        pci_path: device
            .pci_info()
            .ok()
            .and_then(|pci| topology::bus_id(&pci.bus_id))
            .map(|id| topology::pci_path(&id)),
        ..Gpu::default()
    };
    let clients = device.mps_running_compute_processes().unwrap_or_default();
    let processes = compute.map(|compute| merge(compute.into_iter().chain(clients), graphics));
    Ok(Reading { gpu, processes, slices: if mig { read_slices(index, device) } else { Vec::new() } })
}

/// Reads a card's MIG slices, whose numbers may have gaps.
fn read_slices(index: u32, device: &Device) -> Vec<Reading> {
    let read = |slice| {
        let mut reading = read_card(index, &device.mig_device_by_index(slice).ok()?).ok()?;
        (reading.gpu.slice, reading.gpu.pci_path) = (Some(slice), None);
        Some(reading)
    };
    (0..device.mig_device_count().unwrap_or(0)).filter_map(read).collect()
}

fn figure<T>(result: Result<T, NvmlError>, broken: &mut Option<String>) -> Result<Option<T>, NvmlError> {
    match result {
        Ok(value) => return Ok(Some(value)),
        Err(error @ (NvmlError::FailedToLoadSymbol(_) | NvmlError::FunctionNotFound)) => {
            return Err(error);
        }
        Err(NvmlError::NotSupported | NvmlError::NoPermission | NvmlError::InsufficientSize(_)) => {}
        Err(error) => *broken = broken.take().or(Some(describe(&error))),
    }
    Ok(None)
}

fn health(device: &Device) -> Option<String> {
    let is_set = |field| {
        let sample = device
            .field_values_for(&[FieldId(field)])
            .ok()
            .and_then(|mut samples| samples.pop()?.ok()?.value.ok());
        matches!(sample, Some(SampleValue::U32(1..) | SampleValue::U64(1..) | SampleValue::I64(1..)))
    };
    let fault = if is_set(NVML_FI_DEV_GET_GPU_RECOVERY_ACTION) {
        fault::RECOVERY
    } else if is_set(NVML_FI_DEV_REMAPPED_FAILURE) {
        fault::ROW_REMAP
    } else if matches!(device.compute_mode(), Ok(ComputeMode::Prohibited)) {
        fault::PROHIBITED
    } else {
        return None;
    };
    Some(fault.into())
}

fn describe(error: &NvmlError) -> String {
    match error {
        NvmlError::GpuLost => fault::LOST.into(),
        NvmlError::ResetRequired => fault::RECOVERY.into(),
        other => format!("it cannot be read: {other}"),
    }
}

/// NVML lists a process of both kinds twice.
fn merge(compute: impl Iterator<Item = ProcessInfo>, graphics: Vec<ProcessInfo>) -> Vec<SeenProcess> {
    let mut seen: Vec<SeenProcess> = Vec::new();
    for (kind, process) in compute
        .map(|process| (Kind::Compute, process))
        .chain(graphics.into_iter().map(|process| (Kind::Graphics, process)))
    {
        match seen.iter_mut().find(|known| known.pid == process.pid) {
            Some(known) if known.kind != kind => known.kind = Kind::Both,
            Some(_) => {}
            None => seen.push(SeenProcess {
                pid: process.pid,
                kind,
                program: std::fs::read_to_string(format!("/proc/{}/comm", process.pid)).ok(),
                memory_mb: match process.used_gpu_memory {
                    UsedGpuMemory::Used(bytes) => Some(bytes >> 20),
                    UsedGpuMemory::Unavailable => None,
                },
            }),
        }
    }
    seen
}

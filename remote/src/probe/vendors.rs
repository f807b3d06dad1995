//! One report for a host with cards of both vendors. NVIDIA's come first, and so keep the indices of `nvidia-smi`.

use gpudibs_policy::{Gpu, ProbeReport};

use super::amd::Sysfs;
use super::error::DriverError;
use super::reading::{Reading, Readings};

const NVIDIA: u64 = 0x10de;
/// The first byte of a PCI class.
const DISPLAY_CONTROLLER: u64 = 0x03;

pub fn join(nvidia: Result<Readings, DriverError>, sysfs: &Sysfs) -> Result<ProbeReport, DriverError> {
    let amd = sysfs.cards();
    let has_real_amd_card = amd.iter().any(|gpu| !gpu.integrated);
    let mut report = match nvidia {
        Ok(readings) => readings,
        Err(error) if amd.is_empty() => return Err(error),
        Err(error) => match nvidia_cards_on_the_bus(sysfs) {
            1.. if !has_real_amd_card => return Err(error),
            count => {
                let cards = (0..count).map(|index| Reading::failed(index, error.to_string())).collect();
                Readings { cards, ..Readings::default() }
            }
        },
    }
    .into_report();
    let first = report.gpus.iter().map(|gpu| gpu.index + 1).max().unwrap_or(0);
    let has_real_card = has_real_amd_card || first > 0;
    let placed =
        |gpu: Gpu| Gpu { index: first + gpu.index, integrated: gpu.integrated && has_real_card, ..gpu };
    report.gpus.extend(amd.into_iter().map(placed));
    Ok(report)
}

fn nvidia_cards_on_the_bus(sysfs: &Sysfs) -> u32 {
    let is_card = |address: &String| {
        let number = |file| sysfs.number(&format!("sys/bus/pci/devices/{address}/{file}"));
        number("vendor") == Some(NVIDIA)
            && number("class").is_some_and(|class| class >> 16 == DISPLAY_CONTROLLER)
    };
    sysfs.names("sys/bus/pci/devices").into_iter().flatten().filter(is_card).count() as u32
}

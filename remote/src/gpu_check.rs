//! The job of `gpudibs doctor --jobs`: the smallest CUDA or HIP program.

use std::error::Error;
use std::io::Write;

use gpudibs_process::sys::{Cuda, Hip};
use gpudibs_protocol::{GPU_IS_READY, NO_HIP};

const BYTES: usize = 256 << 20;

/// Holds some memory on its card until it is ended.
pub(crate) fn with_cuda(locked: &str) -> Result<(), Box<dyn Error>> {
    let cuda = Cuda::open()?;
    let devices = cuda.devices()?;
    let hex = |uuid: &[u8; 16]| String::from_iter(uuid.iter().map(|byte| format!("{byte:02x}")));
    // A UUID is written as GPU- or MIG-, and then its digits in groups.
    let wanted = String::from_iter(locked.split('-').skip(1));
    match &devices[..] {
        [(device, uuid)] if hex(uuid) == wanted => cuda.allocate(*device, BYTES)?,
        [(_, uuid)] => {
            return Err(format!("CUDA sees another card, {}, in place of {locked}", hex(uuid)).into());
        }
        _ => return Err(format!("CUDA sees {} cards, in place of only {locked}", devices.len()).into()),
    }
    stay(GPU_IS_READY)
}

/// The same on AMD. `locked` is the card's PCI address without its last digit, in which partitions differ.
pub(crate) fn with_hip(locked: &str) -> Result<(), Box<dyn Error>> {
    let Some(hip) = Hip::open() else { return stay(NO_HIP) };
    match &hip.devices()?[..] {
        [address] if address.starts_with(locked) => hip.allocate(BYTES)?,
        [address] => {
            return Err(format!("HIP sees another card, at {address}, in place of that at {locked}").into());
        }
        all => return Err(format!("HIP sees {} cards, in place of only that at {locked}", all.len()).into()),
    }
    stay(GPU_IS_READY)
}

fn stay(news: &str) -> Result<(), Box<dyn Error>> {
    writeln!(std::io::stdout(), "{news}")?;
    loop {
        std::thread::park();
    }
}

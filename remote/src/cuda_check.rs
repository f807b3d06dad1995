//! The job of `gpudibs doctor --jobs`: the smallest CUDA program, which needs only the driver.

use std::io::Write;

use gpudibs_process::sys::Cuda;
use gpudibs_protocol::CUDA_IS_READY;

const BYTES: usize = 256 << 20;

/// Holds some memory on its card until it is ended.
pub(crate) fn run(locked: &str) -> Result<(), Box<dyn std::error::Error>> {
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
    writeln!(std::io::stdout(), "{CUDA_IS_READY}")?;
    loop {
        std::thread::park();
    }
}

//! The job of `gpudibs doctor --jobs`: the smallest CUDA program, which needs only the driver.

use std::io::Write;

use crate::sys::Cuda;

/// The helper's argument for it. The UUID of the card that it is to see follows.
pub const VERB: &str = "check-cuda";
/// The line that it prints once it holds its memory.
pub const READY: &str = "ready";
const BYTES: usize = 256 << 20;

/// Holds some memory on its card until it is ended.
pub(crate) fn run(locked: &str) -> Result<(), String> {
    let cuda = Cuda::open()?;
    let devices = cuda.devices()?;
    let hex = |uuid: &[u8; 16]| String::from_iter(uuid.iter().map(|byte| format!("{byte:02x}")));
    // A UUID is written as GPU- or MIG-, and then its digits in groups.
    let wanted = String::from_iter(locked.split('-').skip(1));
    match &devices[..] {
        [(device, uuid)] if hex(uuid) == wanted => cuda.allocate(*device, BYTES)?,
        [(_, uuid)] => return Err(format!("CUDA sees another card, {}, in place of {locked}", hex(uuid))),
        _ => return Err(format!("CUDA sees {} cards, in place of only {locked}", devices.len())),
    }
    writeln!(std::io::stdout(), "{READY}").map_err(|error| error.to_string())?;
    loop {
        std::thread::park();
    }
}

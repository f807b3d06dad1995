//! `gpudibs skill`

use gpudibs_client::failure::Result;

use crate::output;

pub fn run() -> Result<u8> {
    output::styled(include_str!("skill.md")).map(|()| 0)
}

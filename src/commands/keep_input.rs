//! `gpudibs keep-input`, by which the Python package puts a large pickle into the pool.

use gpudibs_client::failure::Result;
use serde_json::json;

use crate::output;
use crate::session::Session;

pub fn run(session: &Session) -> Result<u8> {
    let path = session.keep_input(std::io::stdin().lock())?;
    output::json(&json!({"path": path.to_string_lossy()})).map(|()| 0)
}

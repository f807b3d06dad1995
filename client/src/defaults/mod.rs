//! Defaults for the options of `submit`.
//!
//! What the user gives wins. Then come the `#SBATCH` lines of their `--script`, the profile that they have named, their project's `gpudibs.toml`, and their own
//! `config.toml`.

mod file;
mod layers;
mod resolver;
mod script;
mod trust;

pub use layers::Purpose;
pub use resolver::{Defaults, OptionOrigin};
pub use trust::{TrustReport, set_trust};

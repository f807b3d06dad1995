//! `submit --script`: a batch script for Slurm, whose `#SBATCH` lines become options.

mod directives;
mod translate;
mod values;

pub use directives::has_directives;
pub use translate::{Target, Translation, translate};

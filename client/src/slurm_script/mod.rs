//! `submit --script`: a batch script for Slurm, whose `#SBATCH` lines become options.

mod directives;
mod translate;
mod unset_variables;
mod values;

pub use directives::has_directives;
pub use translate::{Target, Translation, translate};
pub use unset_variables::unset_variables;

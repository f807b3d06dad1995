//! What a back end must do, and the data that it returns. The back ends themselves are in `backends/`.

mod feature;
mod findings;
mod gpus;
mod interface;
mod reports;

pub use feature::Feature;
pub use findings::{Finding, Findings, Level};
pub use gpus::*;
pub use interface::{Backend, BatchJob, BatchSubmitter, Canceller, Terminal};
pub use reports::*;

//! The decisions of gpudibs, as pure functions of plain data.
//!
//! Nothing here reads a file, a clock or a GPU, and every refusal carries its reason.

mod advice;
mod booking;
mod explain;
mod free;
mod gpu;
mod load;
mod needs;
mod order;
mod rank;
#[cfg(test)]
mod samples;
mod sharing;
mod words;

pub use advice::Advice;
pub use booking::{Asker, Booked, Opening, earliest_opening};
pub use explain::shortage;
pub use free::{Card, Hold, HostView, Obstacle};
pub use gpu::{Gpu, GpuProcess, MachineLoad, Report};
pub use load::{IDLE_BELOW, Occupant, Sample};
pub use needs::{Criteria, Needs, Rules, Strategy, megabytes_in};
pub use order::{Board, Contender, Keep, Plan, Turn, Waiting, keeping_host, line, plan};
pub use rank::{Grade, Offer, best_hope, best_offer, card_rank};
pub use sharing::{Sharer, SharingRules};
pub use words::{count, gigabytes};

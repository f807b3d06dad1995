//! The decisions of gpudibs, as pure functions of plain data.
//!
//! Nothing here reads a file, a clock or a GPU, and every refusal carries its reason.

mod advice;
mod booking;
mod card;
mod explain;
mod free;
mod gpu;
mod health;
mod invalid_value;
mod load;
mod needs;
mod order;
mod rank;
mod reserving;
#[cfg(test)]
mod samples;
mod sharing;
mod words;

pub use advice::Advice;
pub use booking::{Opening, earliest_opening};
pub use card::{Booked, Card, Hold, HostView, Obstacle, Rest, Sharer};
pub use explain::shortage;
pub use gpu::{Gpu, GpuProcess, MachineLoad, ProbeReport};
pub use health::{Blame, FAILURES_IN_A_ROW, Suspicion, Symptoms, most_cards_fail, rest_after};
pub use invalid_value::InvalidValue;
pub use load::{IDLE_BELOW, Occupant, Sample};
pub use needs::{Asker, Criteria, Needs, Rules, SharingRules, Strategy, megabytes_in};
pub use order::{Contender, HostState, Plan, Reservation, Turn, Waiting, line, plan};
pub use rank::{Grade, Offer, best_host, best_offer, best_possible_grade, card_rank};

pub use reserving::{fits_in, is_worth_moving};
pub use words::{count, gigabytes};

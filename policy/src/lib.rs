//! The decisions of gpudibs, as pure functions of plain data.
//!
//! Nothing here reads a file, a clock or a GPU, and every refusal carries its reason.

mod across_hosts;
mod advice;
mod booking;
mod card;
mod compatible;
mod explain;
mod free;
mod gpu;
mod hardware;
mod health;
mod invalid_value;
mod load;
mod needs;
mod network;
mod order;
mod planned_host;
mod preemption;
mod rank;
mod reserving;
mod resources;
#[cfg(test)]
mod samples;
mod sharing;
pub mod start_times;
mod walk;
mod words;

pub use across_hosts::{ChosenHosts, HostOption, Room, best_hosts, on_distinct_machines};
pub use advice::Advice;
pub use booking::{Opening, earliest_opening};
pub use card::{Booked, Card, Hold, HostView, Obstacle, PreemptibleJob, Rest, Sharer, YieldRequest};
pub use explain::shortage;
pub use gpu::{Gpu, GpuProcess, MachineLoad, ProbeReport};
pub use hardware::{Arch, Vendor, Version, Wanted};
pub use health::{Blame, FAILURES_IN_A_ROW, Suspicion, Symptoms, most_cards_fail, rest_after};
pub use invalid_value::InvalidValue;
pub use load::{IDLE_BELOW, Occupant, Sample};
pub use needs::{Asker, Criteria, Needs, Rules, SharingRules, Strategy, megabytes_in};
pub use network::{Interface, Network, interfaces_to_meet_on};
pub use order::{Part, Plan, line, plan};
pub use planned_host::{HostState, Reservation};
pub use preemption::{Preemption, best_preemption};
pub use rank::{Grade, Offer, best_host, best_offer, best_possible_grade, card_rank};
pub use resources::{Amount, HostShortfall, Resources, parse_size};
pub use walk::{Contender, Turn, Waiting};

pub use reserving::{fits_in, is_worth_moving, sure_to_fit_at};
pub use words::{count, gigabytes, memory_size};

//! The promises, under crashes, races, other users and other releases.

mod chaos;
mod crashes;
mod formats;
mod parsers;
mod privileged;
pub mod races;
mod recovery;
mod releases;
mod users;

//! Probing and metering the cards.

mod doctor_jobs;
mod metering;
pub mod nvml;
mod smi;

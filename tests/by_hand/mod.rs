//! A job runs and stops as it would by hand, and what is typed is read as it was meant.

mod choices;
mod inheriting;
mod stopping;
mod streams;
mod values;

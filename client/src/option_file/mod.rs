//! The options of a job as keys and values in TOML, which job files and files of defaults share.

mod reader;
pub mod schema;
mod settings;

pub use reader::Reader;
pub use settings::{
    ACTIVATIONS, BATCH_KEYS, GRID_KEYS, Setting, Settings, ValueKind, key_of, option_of, refusal_as_default,
    request_of, scalar,
};

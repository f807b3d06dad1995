//! Options that several commands share, and how they become the library's plain requests.

mod defaults;
mod environment;
mod forward;
mod gpus;
mod input;
mod job;
mod many;
mod resources;
mod selection;

pub use forward::ForwardArgs;
pub use gpus::GpuArgs;
pub use input::{read_input, read_jobs};
pub use job::JobArgs;
pub use many::{BatchArgs, MANY};
pub use resources::{AllResourceArgs, ResourceArgs};
pub use selection::SelectionArgs;

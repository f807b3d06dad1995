//! What a user asks for, as plain data. The command line, a sweep and a job file all build a [`JobRequest`].

mod batch_options;
mod default_options;
mod environment;
mod gpu_options;
mod input;
mod job_request;
mod keys;
mod naming;
mod resource_options;

pub use batch_options::BatchOptions;
pub use default_options::DefaultOptions;
pub use environment::EnvironmentOptions;
pub(crate) use environment::{add_variables, variable_names};
pub(crate) use gpu_options::parse_count;
pub use gpu_options::{GpuOptions, parse_gigabytes};
pub use input::JobInput;
pub use job_request::{JobRequest, ScriptAsRead};
pub use keys::{OPTIONS, Setter};
pub(crate) use naming::default_name;
pub use resource_options::ResourceOptions;
pub(crate) use resource_options::shape;

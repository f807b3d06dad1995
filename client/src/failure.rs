//! How a command fails: a cause, perhaps a line for each host, a next step, and an exit code.

use gpudibs_jobs::placeholders::{self, NotInert};
use gpudibs_policy::InvalidValue;
use gpudibs_pool::{Error, variables};
use schemars::JsonSchema;
use serde::Serialize;

/// The exit code of `run` for a fault of its own.
pub const RUN_FAULT: u8 = 125;

pub type Result<T, E = Failure> = std::result::Result<T, E>;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Failed,
    /// A wrong call, or bad settings.
    Usage,
    NoGpuNow,
    TimedOut,
    Interrupted,
    ClosedPipe,
}

/// A cause that a program may want to tell from the others of its [`Kind`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Cause {
    NoPool,
    BadSettings,
    NoSuchJob,
    LaterFormat,
    DiskFull,
    /// Another submit has won the race for a `--key`.
    KeyTaken,
    /// The pool has no host, card or size that the job asks for.
    NeverFits,
}

#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Failure {
    pub kind: Kind,
    pub cause: Option<Cause>,
    pub message: String,
    pub details: Vec<String>,
    pub hint: Option<String>,
}

/// What a command prints if it fails before it has printed its own object.
#[derive(Serialize, JsonSchema)]
pub struct ErrorObject<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    job_id: Option<&'a str>,
    error: ErrorReport<'a>,
}

#[derive(Serialize, JsonSchema)]
struct ErrorReport<'a> {
    /// A word that programs can rely on, such as `usage` or `no_gpu_now`.
    code: &'static str,
    message: &'a str,
    details: &'a [String],
    hint: Option<&'a str>,
}

impl Failure {
    pub fn new(kind: Kind, message: impl Into<String>) -> Failure {
        Failure { kind, cause: None, message: message.into(), details: Vec::new(), hint: None }
    }

    pub fn failed(message: impl Into<String>) -> Failure {
        Failure::new(Kind::Failed, message)
    }

    pub fn usage(message: impl Into<String>) -> Failure {
        Failure::new(Kind::Usage, message)
    }

    pub fn never_fits(message: impl Into<String>) -> Failure {
        Failure::usage(message).caused_by(Cause::NeverFits)
    }

    pub fn interrupted() -> Failure {
        Failure::new(Kind::Interrupted, "interrupted")
    }

    pub fn saying(self, message: String) -> Failure {
        Failure { message, ..self }
    }

    pub fn details(self, details: Vec<String>) -> Failure {
        Failure { details, ..self }
    }

    pub fn hint(self, hint: impl Into<String>) -> Failure {
        Failure { hint: Some(hint.into()), ..self }
    }

    pub fn caused_by(self, cause: Cause) -> Failure {
        Failure { cause: Some(cause), ..self }
    }

    /// The word for it in JSON. Programs rely on these.
    pub fn code(&self) -> &'static str {
        match (self.cause, self.kind) {
            (Some(Cause::NoPool), _) => "no_pool",
            (Some(Cause::BadSettings), _) => "bad_settings",
            (Some(Cause::NoSuchJob), _) => "no_such_job",
            (Some(Cause::LaterFormat), _) => "later_format",
            (Some(Cause::DiskFull), _) => "disk_full",
            (Some(Cause::KeyTaken), _) | (None, Kind::Failed | Kind::ClosedPipe) => "failed",
            (Some(Cause::NeverFits), _) | (None, Kind::Usage) => "usage",
            (None, Kind::NoGpuNow) => "no_gpu_now",
            (None, Kind::TimedOut) => "timed_out",
            (None, Kind::Interrupted) => "interrupted",
        }
    }

    /// `job_id` is for `events`, which goes on after a failure that concerns one job.
    pub fn object<'a>(&'a self, job_id: Option<&'a str>) -> ErrorObject<'a> {
        let Failure { message, details, hint, .. } = self;
        ErrorObject {
            job_id,
            error: ErrorReport { code: self.code(), message, details, hint: hint.as_deref() },
        }
    }

    /// Blames the call: for a file that the user named.
    pub fn as_usage(error: Error) -> Failure {
        Failure { kind: Kind::Usage, cause: None, ..error.into() }
    }

    /// As one entry in a list of faults.
    pub fn lines(&self) -> Vec<String> {
        let hint = self.hint.iter().map(|hint| format!("hint: {hint}"));
        [self.message.clone()]
            .into_iter()
            .chain(self.details.iter().cloned().chain(hint).map(|line| format!("  {line}")))
            .collect()
    }

    pub fn exit_code(&self) -> u8 {
        match self.kind {
            Kind::ClosedPipe => 0,
            Kind::Failed => 1,
            Kind::Usage => 2,
            Kind::NoGpuNow => 75,
            Kind::TimedOut => 124,
            Kind::Interrupted => 130,
        }
    }

    /// `run` exits as its job did, so its own faults keep clear of the usual codes.
    pub fn exit_code_of_run(&self) -> u8 {
        match self.kind {
            Kind::Failed | Kind::Usage => RUN_FAULT,
            Kind::ClosedPipe => 141,
            _ => self.exit_code(),
        }
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Failure {
        let message = error.to_string();
        match error {
            Error::Settings { .. } => Failure::usage(message).caused_by(Cause::BadSettings),
            Error::NoPool { path, .. } => Failure::usage(message).caused_by(Cause::NoPool).hint(format!(
                "check that its disk is mounted, or make it: gpudibs init {} HOST...",
                path.display()
            )),
            Error::Untrusted { fix, .. } => Failure::usage(message).hint(fix),
            Error::LaterFormat { .. } => Failure::failed(message)
                .caused_by(Cause::LaterFormat)
                .hint("install a later release of gpudibs"),
            _ if error.is_disk_full() => Failure::failed(message)
                .caused_by(Cause::DiskFull)
                .hint("the disk is full, or you are over quota: make room and try again"),
            _ if error.io_kind() == Some(std::io::ErrorKind::PermissionDenied) => Failure::failed(message)
                .hint("if the pool is for a group, check with `id` that you are in it"),
            Error::Io { .. } | Error::Damaged { .. } => Failure::failed(message),
        }
    }
}

impl From<NotInert> for Failure {
    fn from(error: NotInert) -> Failure {
        let key = &error.key;
        let own =
            key.strip_prefix(placeholders::OWN_PREFIX).map(|name| format!("GPUDIBS_{}", name.to_uppercase()));
        let variable = own.unwrap_or_else(|| variables::parameter(key));
        Failure::usage(error.to_string()).hint(format!("write \"${variable}\" in place of {{{key}}}"))
    }
}

impl From<InvalidValue> for Failure {
    fn from(error: InvalidValue) -> Failure {
        Failure::usage(error)
    }
}

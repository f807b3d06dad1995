//! Job folders. **One file decides who runs an attempt, and one how it ended.**
//!
//! | step | committed by | who |
//! |---|---|---|
//! | the attempt exists, `queued` | renaming its whole folder into `jobs/` | the launcher |
//! | it waits | linking its ticket | the same |
//! | it is someone's | linking `claim.json` | a supervisor, or a cancel |
//! | the command runs | `pid` | `launch.sh` after a set-up, else the supervisor |
//! | the command has returned | `.exit_code`, renamed to `exit_code` | `launch.sh`, else the supervisor |
//! | it has ended | linking `end.json` | the supervisor, else whoever settles it |
//! | its GPUs are free | the final `status` | the same |
//!
//! - `claim.json` is never renamed or removed. You own the attempt only if you read your own token
//!   back, since `link` can report failure after it succeeded. This is the one point where machines
//!   compete, and the file server settles it.
//! - A cancel writes the file `cancel`, then tries to claim. If it wins, that claim is the end. If
//!   it loses, the supervisor finds the file.
//! - The first `end.json` wins. `status` is the same fact in a word, for people.
//! - An attempt with a claim, a dead holder and no end is settled by any process of its user on the
//!   holder's machine. An unreachable host proves nothing.
//! - A retry is the publishing of the next attempt's folder, allowed once this one has an end. A job's
//!   state is that of its last attempt, or `queued` while an automatic retry is due. A job that is resumed, has given
//!   way or is requeued goes on by such a retry too.

pub mod artifacts;
mod attempt;
mod batch;
mod changes;
mod claim;
mod claiming;
mod code_state;
pub mod conda;
mod dependency;
pub mod dependency_list;
mod eligibility;
mod end;
pub mod environment;
mod failure_reason;
mod fair_share;
pub mod files;
pub mod frozen;
mod full_disk;
pub mod git;
pub mod history;
mod id;
pub mod import_paths;
pub mod index;
pub mod inheritance;
mod job_state;
mod max_running;
mod next_attempt;
mod node_ends;
mod node_folder;
mod numbered;
pub mod on_end;
mod outcome;
pub mod placeholders;
mod preempting;
pub mod privacy;
mod process_limits;
pub mod python_json;
mod relations;
mod requests;
pub mod rests;
pub mod results;
mod rounds;
pub mod settle;
pub mod shell_text;
mod slurm;
pub mod slurm_script;
mod spec;
mod stop;
pub mod submit_key;
pub mod sweep_values;
mod ticket;
mod ticket_copies;
mod time_limit;
mod usage;
mod waitlist;
mod warning;
mod workdir;
pub mod yaml;

pub use attempt::{Attempt, AttemptDraft, State};
pub use batch::{Batch, Named, Seal};
pub use changes::{Change, Terms};
pub use claim::{Claim, Claimant, GivenGpu, Node, NodeRun, Run, RunTerms, Unshared};
pub use claiming::{ClaimRefused, claim_for_run, prepare_to_claim};
pub use code_state::CodeState;
pub use dependency::DependencyCheck;
pub use eligibility::{Circumstances, Eligibility, Wait};
pub use end::{End, Evidence, Requeue, Status, Stop};
pub use fair_share::{GpuLimit, Holdings, last_start, note_start};
pub use id::{AttemptId, JobId};
pub use job_state::JobState;
pub use max_running::Places;
pub use next_attempt::cards_to_avoid;
pub use node_ends::{FirstStop, NodeEnd, StopCause, end_node};
pub use node_folder::{NodeFolder, Stream};
pub use outcome::{JobOutcome, PastAttempt};
pub use process_limits::ProcessLimits;
pub use relations::{Dependency, DependencyList, Membership};
pub use requests::{Answer, OpenRequest, SupervisorRequest};
pub use rounds::{NodeOffer, Offered, Round, RoundDecision};
pub use slurm::{Sent, is_slurm_id};
pub use slurm_script::SlurmScript;
pub use spec::{
    Activation, Command, Inheritance, Input, Launcher, LeftFiles, OutOfReach, SlurmAsk, Snapshot, Spec,
    ToSync,
};
pub use ticket::{Ticket, Tickets, WAKE};
pub use time_limit::{TimeChange, check_time_limit};
pub use usage::{CardUse, Gauge, HostUse, Usage};
pub use waitlist::{Entry, Waitlist};
pub use warning::Warning;
pub use workdir::{Workdir, WorkdirNotSeen};

//! What an attempt asks of Slurm, and what Slurm calls it.

use gpudibs_pool::{Result, record, text};
use serde::{Deserialize, Serialize};

use crate::{Attempt, files};

/// `slurm.json`: the Slurm job as which an attempt was sent.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Sent {
    /// `123`, or `123_4` for a task of an array.
    pub slurm_job_id: String,
    /// How many tasks that array has.
    pub array_size: Option<usize>,
    /// Whether the attempt needs a new Slurm job if this one ends before the attempt has started.
    #[serde(default)]
    pub send_again: bool,
}

impl Sent {
    /// The id of the whole array, or else of the job.
    pub fn whole(&self) -> &str {
        self.slurm_job_id.split('_').next().unwrap_or_default()
    }
}

/// A Slurm id is checked because it goes into argument lists, and may come from another user's folder.
pub fn is_slurm_id(text: &str) -> bool {
    text.len() < 40
        && text.splitn(2, '_').all(|part| !part.is_empty() && part.bytes().all(|byte| byte.is_ascii_digit()))
}

impl Attempt {
    pub fn sent(&self) -> Result<Option<Sent>> {
        Ok(record::read::<Sent>(&self.dir, files::SENT)?.filter(|sent| is_slurm_id(&sent.slurm_job_id)))
    }

    /// Writes `slurm.json`. If a power cut undoes that, the attempt is sent again, and its claim lets it run only once.
    pub fn set_sent(&self, sent: &Sent) -> Result<()> {
        self.dir.remove(files::DEFERRED)?;
        self.dir.replace(files::SENT, &record::encode(sent))
    }

    /// Why the attempt has not been sent to Slurm yet, if it is deferred.
    pub fn deferral(&self) -> Option<String> {
        text::last_line(&self.tail_of(files::DEFERRED))
    }

    pub fn defer(&self, why: &str) -> Result<()> {
        if self.deferral().as_deref() == Some(why) {
            return Ok(());
        }
        self.dir.replace_unsynced(files::DEFERRED, format!("{why}\n").as_bytes())
    }
}

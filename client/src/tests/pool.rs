//! A pool on the in-memory back end.

use std::sync::Arc;

use gpudibs_jobs::End;
use gpudibs_pool::WithPath;
use tempfile::TempDir;

use crate::backends::memory::MemoryBackend;
use crate::failure::Result;
use crate::{Client, Context, Job, Silent, Status};

/// A client on a pool of its own, which is deleted with it.
pub struct TestPool {
    pub client: Client,
    backend: Arc<MemoryBackend>,
    _folder: TempDir,
}

impl TestPool {
    pub fn with_cards(cards: usize) -> Result<TestPool> {
        let folder = tempfile::tempdir().with_path("create", "a folder for the pool")?;
        std::fs::write(folder.path().join("hosts.txt"), "memory").with_path("write", folder.path())?;
        let context = Context::open(folder.path(), Arc::new(Silent))?;
        let backend = Arc::new(MemoryBackend::new(context, cards));
        let client = Client::with_backend(folder.path(), Arc::new(Silent), |_| backend.clone())?;
        Ok(TestPool { client, backend, _folder: folder })
    }

    pub fn end(&self, job: &Job, status: Status) -> Result<()> {
        self.backend.end(&job.attempt.id, End::declared(status, "the test said so"))
    }
}

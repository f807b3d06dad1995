//! An asker's side of a pre-emption: asking pre-emptible jobs on this machine to give way.

use std::io;
use std::os::unix::net::UnixDatagram;
use std::time::{Duration, Instant};

use gpudibs_locks::{
    CardLocks, Found, Guard, LockName, Locks, Machine, PendingYield, ProcessId, Promises, Yielding,
    machine_wide,
};
use gpudibs_policy::YieldRequest;
use gpudibs_pool::{Pool, Result, Timestamp, polling};
use gpudibs_protocol::{AskToYield, YieldOutcome};

/// The socket on which the supervisor with this token hears that it has been asked.
pub fn listen(token: &str) -> io::Result<Option<UnixDatagram>> {
    let socket = machine_wide::bind(&socket_name(token))?;
    socket.iter().try_for_each(|socket| socket.set_nonblocking(true)).map(|()| socket)
}

fn socket_name(token: &str) -> String {
    format!("yield/{token}")
}

/// Writes the request and calls the victims' supervisors. Returns false, having asked nobody, if another job has taken
/// or asked for one of the cards since they were chosen.
pub fn ask(pool: &Pool, asked: &YieldRequest) -> Result<bool> {
    let guard = Guard::take(pool)?;
    let is_taken = |uuid: &String| {
        let lock = LockName::gpu(uuid).and_then(|name| guard.locks.read_live(&name));
        lock.is_some_and(|found| !matches!(found, Found::Lock(lock) if asked.victims.contains(&lock.token)))
    };
    if asked.gpu_uuids.iter().any(is_taken) || !guard.change_promises(|promises| add(promises, asked))? {
        return Ok(false);
    }
    drop(guard);
    asked.victims.iter().for_each(|token| _ = machine_wide::send_to(&socket_name(token)));
    Ok(true)
}

fn add(promises: &mut Promises, asked: &YieldRequest) -> bool {
    promises.requests.retain(|other| other.asked.job_id != asked.job_id);
    if promises
        .requests
        .iter()
        .flat_map(|other| &other.asked.gpu_uuids)
        .any(|it| asked.gpu_uuids.contains(it))
    {
        return false;
    }
    let now = Timestamp::now();
    for victim in promises.jobs.iter_mut().filter(|job| asked.victims.contains(&job.token)) {
        if victim.yielding == Some(Yielding::Unasked) {
            victim.yielding = Some(Yielding::AskedAt(now));
        }
    }
    let (machine, process) = (Machine::this().clone(), ProcessId::myself());
    promises.requests.push(PendingYield { asked: asked.clone(), machine, process, renewed_at: now });
    true
}

/// For a launcher. `meanwhile` is called once the victims have been asked.
pub fn ask_and_wait(
    pool: &Pool,
    AskToYield { request, patience }: &AskToYield,
    meanwhile: impl FnOnce(),
) -> Result<YieldOutcome> {
    if !ask(pool, request)? {
        return Ok(YieldOutcome::Overtaken);
    }
    meanwhile();
    let (locks, began) = (Locks::open_own(pool)?, Instant::now());
    let is_victims =
        |found: &Found| matches!(found, Found::Lock(lock) if request.victims.contains(&lock.token));
    // A promise goes just before its job's locks.
    let has_victim = |uuid: &String| {
        LockName::gpu(uuid).is_some_and(|name| CardLocks::read_holders(&locks, &name).locks().any(is_victims))
    };
    while locks.promises()?.standing().jobs.iter().any(|job| request.victims.contains(&job.token))
        || request.gpu_uuids.iter().any(has_victim)
    {
        if began.elapsed() > *patience {
            return Ok(YieldOutcome::Leaving);
        }
        polling::pause(began, Duration::from_millis(100));
    }
    Ok(YieldOutcome::Gone)
}

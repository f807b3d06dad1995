//! Finding the line that says why a job failed, at the end of its output.

use gpudibs_policy::Blame;
use gpudibs_pool::text;
use regex_lite::Regex;

/// How the CUDA driver, its libraries, ROCm and the frameworks report that GPU memory has run out.
const OUT_OF_MEMORY: &str = "(CUDA|HIP|GPU|XPU) out of memory|(CUDA|HIP|[Cc]uda|cuda runtime|CUDA driver) [Ee]rror.*out of memory\
    |CUDA_ERROR_OUT_OF_MEMORY|cudaErrorMemoryAllocation|hipError(OutOfMemory|MemoryAllocation)|(torch|cuda|memory)\\.OutOfMemoryError\
    |(HIP(BLAS|SOLVER|SPARSE)_STATUS|HIPFFT)_ALLOC_FAILED|rocblas_status_memory_error|miopenStatusAllocFailed|HIP_ERROR_OutOfMemory\
    |(ROCm error|hip\\w* fail|HIP fail).*out of memory|HSA_STATUS_ERROR_OUT_OF_RESOURCES\
    |CU(BLAS|DNN|SOLVER|SPARSE)_STATUS_ALLOC_FAILED|CUFFT_ALLOC_FAILED|CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED\
    |RESOURCE_EXHAUSTED:.*([Oo]ut of memory|[Ff]ailed to allocate)|OOM when allocating|(CUDA|[Cc]uda)\\w* fail.*out of memory\
    |Failed to CUDA (calloc|malloc)|Allocator \\(GPU\\w*\\) ran out of memory|ResourceExhaustedError.*(OOM|[Ff]ailed to allocate)\
    |No available memory for the cache blocks|KV cache.*larger than the available|larger than the maximum number of tokens that can be stored in KV cache\
    |Free memory on device.*is less than desired|out_of_memory: CUDA|std::bad_alloc.*(cuda|CUDA|out_of_memory)|\\[CUDA\\]: out of memory";

/// Faults of the card itself.
const DEVICE_ERROR: &str = "uncorrectable (ECC|NVLink) error|ECC_UNCORRECTABLE|ECCUncorrectable|NVLINK_UNCORRECTABLE|fallen off the bus|GPU is lost\
    |GPU requires reset|Unable to determine the device handle";
/// The driver would not start. "initialization error" is left out, since CUDA says that after a fork.
const DRIVER_ERROR: &str = "CUDA(-capable device\\(s\\) is/are|-capable devices are) busy or unavailable|no CUDA-capable device is detected\
    |No CUDA GPUs are available|CUDA driver initialization failed|CUDA unknown error|Found no NVIDIA driver|system not yet initialized\
    |unsupported display driver / cuda driver combination|forward compatibility was attempted|Driver/library version mismatch\
    |CUDA driver version is insufficient|NVIDIA driver on your system is too old|cuInit.*(fail|error|ERROR)|fail.*cuInit\
    |No HIP GPUs are available|no ROCm-capable device is detected|hipErrorNoDevice\
    |CUDA_ERROR_(NO_DEVICE|DEVICE_UNAVAILABLE|SYSTEM_NOT_READY|SYSTEM_DRIVER_MISMATCH)|cudaError(NoDevice|DevicesUnavailable|SystemNotReady)";
/// Errors on the device that the program has caused.
const PROGRAM_ERROR: &str = "device-side assert triggered|illegal (memory access|instruction)|misaligned address|Memory access fault by GPU\
    |CUDA_ERROR_(ASSERT|ILLEGAL_\\w+|MISALIGNED_ADDRESS)|cudaError(Assert|Illegal\\w+|MisalignedAddress)";
/// Marks a message about memory after which the program goes on.
const SURVIVED: &str = "this is not a failure";

/// The last line of a Python traceback, perhaps after the prefixes of a rank, a worker or a logger.
const EXCEPTION: &str = r"^(\[[^\]]*\]:? ?|\([^)]*\) |ERROR [-0-9:. ]*)*[\w.]*(Error|Exception)(:|$)";

/// Exceptions that only report that another process failed, or that wrap the one that tells why.
const ECHO: &str = "ChildFailedError|ProcessRaisedException|ProcessExitedException|CalledProcessError|DistBackendError|DistNetworkError\
    |Connection (closed|reset) by peer|ResourceExhaustedError|initialization failed|EngineDeadError|Engine process failed|NCCL [Ee]rror|ncclUnhandledCudaError";

/// How PyTorch, gloo, NCCL and JAX report that another process of the job has gone, or does not answer.
const LOST_PEER: &str = "Connection (closed|reset) by (remote )?peer|Broken pipe|DistStoreError|DistNetworkError|Rendezvous(Connection|Timeout|Closed)Error\
    |remote process exited|ncclRemoteError|collective operation timeout|Timed out waiting [0-9]+ms for|[Ss]ocket [Tt]imeout\
    |Gloo connectFullMesh failed|[Cc]oordination ?[Ss]ervice|distributed service detected fatal errors";

/// What libraries print after the error.
const EPILOGUE: &str = "^wandb:|^srun:|^slurmstepd|destroy_process_group|resource_tracker|warnings\\.warn|^traceback ?:|TORCH_USE_CUDA_DSA|CUDA_LAUNCH_BLOCKING\
    |^Set the environment variable HYDRA_FULL_ERROR|^gpudibs: a stage of";

/// torchrun's own lines. It prints the second when a worker has failed, after that worker's last words.
const OF_TORCHRUN: &str = r"torch[./]distributed[./]";
const WORKER_FAILED: &str = "failed (exitcode: ";

/// A line of a stack trace, of C++ or of Python, or of TensorFlow's listing of its memory.
const FRAME: &str = r#"^(\[[^\]]*\]:? ?)? *(frame #|#[0-9]+ |@ +0x|[0-9]+: |at |\*\*\* |\^+$|~*\^+~*$)|File ".*", line [0-9]|bfc_allocator\.cc:[0-9]+\] [^A]|\[0x[0-9a-f]+\]$"#;

/// Python prints this between an exception and one that was raised `from` it.
const DIRECT_CAUSE: &str = "was the direct cause of the following exception";

/// How far from the end an error can still be the cause, in lines that are no frames.
const LINES: usize = 150;
/// How many lines of advice may follow the exception of which a job has died.
const LINES_AFTER_CAUSE: usize = 10;

/// The line that tells of running out of GPU memory, unless the job got over it and died of something else.
pub fn out_of_memory(stderr: &[u8], stdout: &[u8]) -> Option<String> {
    let (says_oom, is_cause) = (matcher(OUT_OF_MEMORY), causes());
    let is_oom = |line: &str| says_oom(line) && !line.contains(SURVIVED);
    let cause_in = |tail: &[u8]| {
        let mut cause = None;
        for line in last_lines(tail) {
            match &cause {
                None if is_oom(&line) => return Some(line),
                None if is_cause(&line) => cause = Some(line),
                Some(_) if line.contains(DIRECT_CAUSE) => cause = None,
                Some(_) if is_cause(&line) || is_oom(&line) => break,
                _ => {}
            }
        }
        cause
    };
    cause_in(stderr)
        .or_else(|| cause_in(stdout))
        .filter(|line| is_oom(line))
        .map(|line| text::clipped(&line, 300))
}

pub fn error(tail: &[u8]) -> Option<String> {
    let lines = last_lines(tail);
    let (mut line, is_epilogue) = (lines.first()?, matcher(EPILOGUE));
    if is_epilogue(line) || matcher(ECHO)(line) {
        let is_cause = causes();
        let own = || {
            lines
                .iter()
                .find(|line| !is_epilogue(line))
                .filter(|_| line.starts_with("srun:") || line.contains("HYDRA_FULL_ERROR"))
        };
        line = lines
            .iter()
            .find(|line| is_cause(line))
            .or_else(|| of_worker(&lines))
            .or_else(own)
            .unwrap_or(line);
    }
    Some(text::clipped(line, 300))
}

/// What a worker of torchrun said last, if it exited without an exception. One that a signal killed has said nothing.
fn of_worker(lines: &[String]) -> Option<&String> {
    let (at, is_of_torchrun) =
        (lines.iter().position(|line| line.contains(WORKER_FAILED))?, matcher(OF_TORCHRUN));
    let was_killed = lines[at].contains(&format!("{WORKER_FAILED}-"));
    let (is_epilogue, mut before) = (matcher(EPILOGUE), lines[at..].iter().filter(|_| !was_killed));
    before.find(|line| !is_of_torchrun(line) && !is_epilogue(line)).or(lines.get(at))
}

/// What the error of which a job has died says of the cause. Earlier lines do not count: libraries warn of a driver
/// that does not start, and go on without it.
pub fn blame(tail: &[u8]) -> Option<Blame> {
    let lines = last_lines(tail);
    let is_cause = causes();
    let last_words = Vec::from_iter(
        error(tail)
            .into_iter()
            .chain(lines.iter().take(LINES_AFTER_CAUSE).find(|line| is_cause(line)).cloned()),
    );
    let kinds =
        [(PROGRAM_ERROR, Blame::Program), (DEVICE_ERROR, Blame::Device), (DRIVER_ERROR, Blame::Driver)];
    kinds
        .into_iter()
        .find(|(pattern, _)| {
            let says = matcher(pattern);
            last_words.iter().any(|line| says(line))
        })
        .map(|(_, blame)| blame)
}

/// Whether the job has died of losing touch with another of its processes, and has no error of its own.
pub fn tells_of_lost_peer(tail: &[u8]) -> bool {
    let (lines, is_lost_peer, is_cause) = (last_lines(tail), matcher(LOST_PEER), causes());
    lines.iter().any(|line| is_lost_peer(line))
        && !lines.iter().any(|line| is_cause(line) && !is_lost_peer(line))
}

fn causes() -> impl Fn(&str) -> bool {
    let (is_exception, is_echo) = (matcher(EXCEPTION), matcher(ECHO));
    move |line| is_exception(line) && !is_echo(line)
}

/// The last lines of a log, the newest first, without colours, blank lines, rules and stack frames.
fn last_lines(tail: &[u8]) -> Vec<String> {
    let tail = String::from_utf8_lossy(tail);
    let tail = regex(r"\x1b\[[0-9;?]*[A-Za-z]").replace_all(&tail, "");
    let is_frame = matcher(FRAME);
    let lines = tail
        .rsplit(['\n', '\r'])
        .filter(|line| line.contains(char::is_alphanumeric) && !is_frame(line))
        .take(LINES);
    lines.map(|line| text::clipped(text::printable(line).trim(), 2000)).collect()
}

fn matcher(pattern: &str) -> impl Fn(&str) -> bool + use<> {
    let regex = regex(pattern);
    move |line| regex.is_match(line)
}

/// The helper needs no other regular expressions, and the lite engine keeps it small.
fn regex(pattern: &str) -> Regex {
    Regex::new(pattern).expect("the patterns in this file are valid")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn out_of_memory(stderr: &[u8]) -> Option<String> {
        super::out_of_memory(stderr, b"")
    }

    #[test]
    fn an_oom_is_found_behind_hundreds_of_frames_and_behind_what_was_raised_from_it() {
        let oom = "torch.OutOfMemoryError: CUDA out of memory.";
        for rest in [
            "frame #3: c10::cuda::check() + 0x8 (0x7f in libc10.so)\n".repeat(600),
            format!("The above exception {DIRECT_CAUSE}:\nRuntimeError: the model did not load"),
        ] {
            assert_eq!(out_of_memory(format!("{oom}\n{rest}").as_bytes()).as_deref(), Some(oom));
        }
        assert_eq!(super::out_of_memory(b"KeyError: 'loss'", oom.as_bytes()), None);
        assert_eq!(out_of_memory(format!("{oom}\nDuring handling of the above exception, another exception occurred:\n(Worker pid=3) KeyError: 1").as_bytes()), None);
    }

    const TORCHRUN: &str = "torch.distributed.elastic.multiprocessing.errors.ChildFailedError:\n======\ntrain.py FAILED\n  exitcode  : 1\n  traceback : see the manual\n======\n";

    #[test]
    fn each_frameworks_message_is_recognised() {
        for line in [
            "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB",
            "RuntimeError: CUDA error: out of memory",
            "jaxlib.xla_extension.XlaRuntimeError: RESOURCE_EXHAUSTED: Out of memory while trying to allocate 8 bytes.",
            "OOM when allocating tensor with shape[8,8] and type float",
            "cuMemAlloc: CUDA_ERROR_OUT_OF_MEMORY",
            "RuntimeError: CUDA driver error: out of memory",
            "Cuda failure 2 'out of memory'",
            "Failed to CUDA calloc 10485760 bytes",
            "ValueError: No available memory for the cache blocks. Try increasing `gpu_memory_utilization`",
            "W bfc_allocator.cc:485] Allocator (GPU_0_bfc) ran out of memory trying to allocate 1GiB",
            "torch.OutOfMemoryError: HIP out of memory",
            "RuntimeError: HIP error: out of memory",
            "RuntimeError: CUDA error: HIPBLAS_STATUS_ALLOC_FAILED when calling `hipblasCreate(handle)`",
            "RuntimeError: miopenStatusAllocFailed",
            "ROCm error: out of memory",
            "hipMalloc failed: out of memory",
            "cupy.cuda.memory.OutOfMemoryError: Out of memory allocating 8 bytes",
        ] {
            assert_eq!(
                out_of_memory(format!("step 1\n{line}\n{TORCHRUN}").as_bytes()).as_deref(),
                Some(line)
            );
        }
    }

    #[test]
    fn an_oom_that_the_job_survived_is_not_its_cause_of_death() {
        assert_eq!(out_of_memory(b"CUDA out of memory, halving the batch\nKeyError: 'loss'\n"), None);
        assert_eq!(out_of_memory(format!("CUDA out of memory\n{}", "step\n".repeat(LINES)).as_bytes()), None);
        assert_eq!(out_of_memory(b"java.lang.OutOfMemoryError: heap\n"), None);
    }

    #[test]
    fn the_error_is_found_behind_an_epilogue_a_progress_bar_and_colours() {
        let cause = "[rank0]: KeyError: 'loss'";
        assert_eq!(error(format!("{cause}\n{TORCHRUN}").as_bytes()).as_deref(), Some(cause));
        assert_eq!(error(format!("{cause}\nwandb: Find logs at: x\n").as_bytes()).as_deref(), Some(cause));
        assert_eq!(error(b"10%\r20%\r\x1b[31mboom\x1b[0m\n").as_deref(), Some("boom"));
    }

    #[test]
    fn a_worker_of_torchrun_that_exits_without_an_exception_is_quoted() {
        let failed = |code| {
            format!("E0104 torch/distributed/elastic/api.py:1002] failed (exitcode: {code}) local_rank: 0")
        };
        let log = |code| {
            let closing =
                "W0104 torch/distributed/elastic/api.py:900] Sending process 7 closing signal SIGTERM";
            format!(
                "dataset not found\n{closing}\n{}\nTraceback (most recent call last):\n{TORCHRUN}",
                failed(code)
            )
        };
        assert_eq!(error(log(1).as_bytes()).as_deref(), Some("dataset not found"));
        assert_eq!(error(log(-11).as_bytes()), Some(failed(-11)));
    }

    #[test]
    fn only_the_error_of_which_a_job_has_died_blames_its_card() {
        let advice = "CUDA kernel errors might be asynchronously reported at some other API call.\nFor debugging consider passing CUDA_LAUNCH_BLOCKING=1\nCompile with `TORCH_USE_CUDA_DSA` to enable device-side assertions.";
        for (error, expected) in [
            ("RuntimeError: CUDA error: uncorrectable ECC error encountered", Some(Blame::Device)),
            (
                "[rank1]: RuntimeError: CUDA error: CUDA-capable device(s) is/are busy or unavailable",
                Some(Blame::Driver),
            ),
            ("RuntimeError: No CUDA GPUs are available", Some(Blame::Driver)),
            ("torch.AcceleratorError: CUDA error: device-side assert triggered", Some(Blame::Program)),
            ("RuntimeError: CUDA error: an illegal memory access was encountered", Some(Blame::Program)),
            ("RuntimeError: CUDA error: initialization error", None),
            ("E failed call to cuInit: CUDA_ERROR_NO_DEVICE\nKeyError: 'lr'", None),
        ] {
            assert_eq!(blame(format!("{error}\n{advice}\n").as_bytes()), expected, "{error}");
        }
        assert_eq!(blame(b"train: cuInit failed with 999\n"), Some(Blame::Driver));
    }
}

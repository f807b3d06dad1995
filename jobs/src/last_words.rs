//! Finding the line that says why a job failed, at the end of its output.

use gpudibs_pool::text;
use regex::bytes::RegexBuilder;

/// What CUDA, PyTorch, JAX and TensorFlow say.
const OUT_OF_MEMORY: &str = "CUDA out of memory|CUDA error: out of memory|CUDA_ERROR_OUT_OF_MEMORY|cudaErrorMemoryAllocation\
    |(torch|cuda|memory)\\.OutOfMemoryError|CUBLAS_STATUS_ALLOC_FAILED|CUDNN_STATUS_ALLOC_FAILED\
    |RESOURCE_EXHAUSTED:.*([Oo]ut of memory|[Ff]ailed to allocate)|OOM when allocating|[Cc]uda\\w* fail.*out of memory";
/// The last line of a Python traceback, perhaps after a rank's prefix.
const EXCEPTION: &str = r"^(\[\w+\]: ?)?[\w.]*(Error|Exception)(:|$)";
/// Exceptions that only report that another process failed.
const ECHO: &str = "ChildFailedError|ProcessRaisedException|ProcessExitedException|CalledProcessError|DistBackendError|DistNetworkError\
    |Connection (closed|reset) by peer|ResourceExhaustedError|initialization failed";
/// What libraries print after the error.
const EPILOGUE: &str = "^wandb:|^srun:|^slurmstepd|destroy_process_group|resource_tracker|warnings\\.warn|^traceback ?:|TORCH_USE_CUDA_DSA|CUDA_LAUNCH_BLOCKING";
/// How far from the end an error can still be the cause.
const LINES: usize = 150;

/// The line that tells of running out of GPU memory, unless the job got over it and died of
/// something else.
pub fn out_of_memory(tail: &[u8]) -> Option<String> {
    let (is_oom, is_cause) = (matcher(OUT_OF_MEMORY), causes());
    let lines = last_lines(tail);
    lines.into_iter().find(|line| is_oom(line) || is_cause(line)).filter(|line| is_oom(line))
}

pub fn error(tail: &[u8]) -> Option<String> {
    let lines = last_lines(tail);
    let last = lines.first()?;
    if matcher(EPILOGUE)(last) || matcher(ECHO)(last) {
        let is_cause = causes();
        let is_epilogue = matcher(EPILOGUE);
        let own = || lines.iter().find(|line| !is_epilogue(line)).filter(|_| last.starts_with("srun:"));
        return Some(lines.iter().find(|line| is_cause(line)).or_else(own).unwrap_or(last).clone());
    }
    Some(last.clone())
}

fn causes() -> impl Fn(&str) -> bool {
    let (is_exception, is_echo) = (matcher(EXCEPTION), matcher(ECHO));
    move |line| is_exception(line) && !is_echo(line)
}

/// The newest first, without colours, blank lines and rules.
fn last_lines(tail: &[u8]) -> Vec<String> {
    let tail = regex(r"\x1b\[[0-9;?]*[A-Za-z]").replace_all(tail, &b""[..]);
    let tail = String::from_utf8_lossy(&tail);
    let lines = tail.rsplit(['\n', '\r']).filter(|line| line.contains(char::is_alphanumeric)).take(LINES);
    lines.map(|line| text::clipped(text::printable(line).trim(), 300)).collect()
}

fn matcher(pattern: &str) -> impl Fn(&str) -> bool + use<> {
    let regex = regex(pattern);
    move |line| regex.is_match(line.as_bytes())
}

fn regex(pattern: &str) -> regex::bytes::Regex {
    RegexBuilder::new(pattern).unicode(false).build().expect("the patterns in this file are valid")
}

#[cfg(test)]
mod tests {
    use super::*;

    const TORCHRUN: &str = "torch.distributed.elastic.multiprocessing.errors.ChildFailedError:\n======\ntrain.py FAILED\n  exitcode  : 1\n  traceback : see the manual\n======\n";

    #[test]
    fn each_frameworks_message_is_recognised() {
        for line in [
            "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB",
            "RuntimeError: CUDA error: out of memory",
            "jaxlib.xla_extension.XlaRuntimeError: RESOURCE_EXHAUSTED: Out of memory while trying to allocate 8 bytes.",
            "OOM when allocating tensor with shape[8,8] and type float",
            "cuMemAlloc: CUDA_ERROR_OUT_OF_MEMORY",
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
}

//! The system calls that Rust cannot vouch for. All of gpudibs's `unsafe` is here.
#![allow(unsafe_code)]

mod gpu_libraries;

pub use gpu_libraries::{Cuda, Hip};

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::os::unix::process::CommandExt;
use std::process::Command;

use nix::libc;
use nix::sys::signal::SigSet;
use nix::unistd::{self, ForkResult};
use procfs::FromRead;
use procfs::process::Stat;

/// Forks. Fails if this process has a second thread.
pub fn fork() -> io::Result<ForkResult> {
    // Under qemu-user, the folder `task` also lists the emulator's own thread, which this count leaves out.
    if Stat::from_file("/proc/self/stat").is_ok_and(|stat| stat.num_threads > 1) {
        return Err(io::Error::other("cannot fork a process that has threads"));
    }
    // SAFETY: with one thread, no lock can be held by a thread that the child lacks.
    Ok(unsafe { unistd::fork() }?)
}

/// Goes on as an orphan in a session of its own, while the process that was started exits.
pub fn detach() -> io::Result<()> {
    close_inherited();
    if fork()?.is_parent() {
        std::process::exit(0);
    }
    unistd::setsid()?;
    std::env::set_current_dir("/")
}

/// Has the command start in a session of its own. A job's supervisor spares such a gpudibs process
/// when it ends what the job has left behind.
pub fn in_new_session(command: &mut Command) -> &mut Command {
    // SAFETY: `setsid` is one system call, which is safe between fork and exec.
    unsafe { command.pre_exec(|| Ok(unistd::setsid().map(drop)?)) }
}

/// Like [`in_new_session`], and makes the command's standard input the session's controlling terminal.
pub fn on_its_terminal(command: &mut Command) -> &mut Command {
    // SAFETY: as above, with one `ioctl` more.
    unsafe {
        in_new_session(command).pre_exec(|| Ok(rustix::process::ioctl_tiocsctty(rustix::stdio::stdin())?))
    }
}

/// Closes every descriptor but the standard three, so that a process which stays behind keeps no
/// pipe of the user's shell open. Call it first thing, before anything is opened.
pub fn close_inherited() {
    let names = fs::read_dir("/proc/self/fd").into_iter().flatten().flatten().map(|entry| entry.file_name());
    let descriptors: Vec<i32> = names.filter_map(|name| name.to_str()?.parse().ok()).collect();
    for descriptor in descriptors.into_iter().filter(|&descriptor| descriptor > 2) {
        // SAFETY: one that survived `exec` lacks FD_CLOEXEC, which Rust sets on all that it opens,
        // so no value in this process owns it.
        unsafe {
            if libc::fcntl(descriptor, libc::F_GETFD) == 0 {
                libc::close(descriptor);
            }
        }
    }
}

/// Keeps this program's code in memory. It lies on the shared disk, and a page that the kernel had dropped would
/// have to wait for that. What exceeds the limit on locked memory becomes this process's own copy.
pub fn pin_program() {
    let (Ok(maps), Ok(program)) = (fs::read_to_string("/proc/self/maps"), std::env::current_exe()) else {
        return;
    };
    for line in maps.lines().filter(|line| line.as_bytes().ends_with(program.as_os_str().as_encoded_bytes()))
    {
        let mut addresses = line.split([' ', '-']).map(|hex| usize::from_str_radix(hex, 16));
        if let (Some(Ok(start)), Some(Ok(end))) = (addresses.next(), addresses.next()) {
            // SAFETY: locking pages neither reads nor changes them, and a bad range only gives an error.
            let is_locked = unsafe { libc::mlock(start as *const libc::c_void, end - start) } == 0;
            if !is_locked && line.contains(" r-") {
                // Where the kernel forbids it, the code stays as it was.
                let _ = copy_privately(start..end);
            }
        }
    }
}

/// Writes read-only memory back as it is, after which the kernel no longer takes it for pages of the file.
fn copy_privately(range: std::ops::Range<usize>) -> io::Result<()> {
    let (memory, mut chunk) =
        (File::options().read(true).write(true).open("/proc/self/mem")?, vec![0; 64 << 10]);
    for start in range.clone().step_by(chunk.len()) {
        let length = chunk.len().min(range.end - start);
        memory.read_exact_at(&mut chunk[..length], start as u64)?;
        memory.write_all_at(&chunk[..length], start as u64)?;
    }
    Ok(())
}

/// Lets go of the pipes to whoever started this process.
pub fn hang_up() {
    if let Ok(null) = File::options().read(true).write(true).open("/dev/null") {
        // `dup2` has no reason to fail here: its source is open, and its targets are the standard streams.
        let _ = (unistd::dup2_stdin(&null), unistd::dup2_stdout(&null), unistd::dup2_stderr(&null));
    }
}

/// Undoes what Rust, `nohup` or a shell did to signals, since `exec` would pass it on.
pub fn restore_signals() {
    for signal in 1..=libc::SIGRTMAX() {
        // The C library refuses the two signals that its `posix_spawn` leaves ignored, so this goes
        // to the kernel, where an action of all zeros is the default.
        let (action, mask_bytes) = ([0u64; 4], size_of::<u64>());
        // SAFETY: the kernel only reads the action, which is as large as it expects. The default
        // action runs none of our code, and a bad number only gives an error.
        unsafe {
            libc::syscall(
                libc::SYS_rt_sigaction,
                signal,
                action.as_ptr(),
                std::ptr::null_mut::<u64>(),
                mask_bytes,
            )
        };
    }
    // Setting the signal mask fails only on an invalid argument, and these are fixed.
    let _ = SigSet::empty().thread_set_mask();
}

/// Has the command start with default signal handling and an empty mask, whatever this process has.
pub fn with_default_signals(command: &mut Command) -> &mut Command {
    let restore = || {
        restore_signals();
        Ok(())
    };
    // SAFETY: that makes only system calls, which are safe between fork and exec.
    unsafe { command.pre_exec(restore) }
}

/// Changes what `ps` and `pkill` take for this process's name and its command line. Where the kernel forbids that, they stay.
pub fn rename_process(name: &str) {
    let rename = || {
        nix::sys::prctl::set_name(&std::ffi::CString::new(name).ok()?).ok()?;
        let stat = Stat::from_file("/proc/self/stat").ok()?;
        let (start, end) = stat.arg_start.zip(stat.arg_end)?;
        let mut line = name.as_bytes().to_vec();
        line.resize(end.checked_sub(start + 1)? as usize, 0);
        File::options().write(true).open("/proc/self/mem").ok()?.write_all_at(&line, start).ok()
    };
    rename();
}

/// Resets SIGCHLD to its default. A process that inherits an ignored SIGCHLD cannot wait for its children.
pub fn allow_waiting() {
    // SAFETY: the default action runs none of our code.
    unsafe { libc::signal(libc::SIGCHLD, libc::SIG_DFL) };
}

/// Has the kernel reap this process's children as they exit. [`allow_waiting`] undoes it.
pub fn leave_no_zombies() {
    // SAFETY: ignoring a signal runs none of our code.
    unsafe { libc::signal(libc::SIGCHLD, libc::SIG_IGN) };
}

pub fn with_umask(command: &mut Command, mask: u32) {
    let set = move || {
        nix::sys::stat::umask(nix::sys::stat::Mode::from_bits_truncate(mask));
        Ok(())
    };
    // SAFETY: `umask` is one system call, which is safe between fork and exec.
    unsafe { command.pre_exec(set) };
}

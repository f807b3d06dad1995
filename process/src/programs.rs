//! Finding the two programs of gpudibs, and bash.

use std::io;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;

use gpudibs_pool::Pool;

pub const HELPER: &str = "gpudibs-remote";
const CURRENT_HELPER: &str = "helper";
const LAUNCHER: &str = "gpudibs";

#[derive(Clone, Copy, PartialEq)]
pub enum Program {
    Launcher,
    Helper,
}

static THIS_PROGRAM: OnceLock<Program> = OnceLock::new();
static FOLDER: OnceLock<PathBuf> = OnceLock::new();

/// Each of the two programs calls this first, so that it starts itself under whatever name its file has.
pub fn identify_as(program: Program) {
    THIS_PROGRAM.get_or_init(|| program);
}

/// Sets the folder in which to look for the two programs, in place of the running program's. The PATH comes second.
pub fn find_programs_in(folder: impl Into<PathBuf>) {
    FOLDER.get_or_init(|| folder.into());
}

pub fn helper() -> io::Result<PathBuf> {
    find(Program::Helper, HELPER)
}

pub fn launcher() -> io::Result<PathBuf> {
    find(Program::Launcher, LAUNCHER)
}

/// The processor types for which a release has a helper, as `uname -m` names them.
pub const PROCESSORS: [&str; 2] = ["aarch64", USUAL_PROCESSOR];
const USUAL_PROCESSOR: &str = "x86_64";

pub fn own_processor() -> String {
    nix::sys::utsname::uname().map(|it| it.machine().display().to_string()).unwrap_or_default()
}

/// What a helper or a link to one is called in a pool, for that processor type.
pub fn name_for(name: &str, processor: &str) -> String {
    if processor == USUAL_PROCESSOR { name.into() } else { format!("{name}.{processor}") }
}

/// The name that a release's helpers have in common, from that of one of their files.
pub fn release_of(file_name: &str) -> &str {
    file_name.split('.').next().unwrap_or(file_name)
}

/// Makes the link `users/<me>/helper` for that processor type lead to a release's helper in the user's `bin/`.
pub fn set_current_helper(pool: &Pool, release: &str, processor: &str) -> gpudibs_pool::Result<()> {
    let (link, file) = (name_for(CURRENT_HELPER, processor), name_for(release, processor));
    pool.in_my_home(|home| home.replace_with_link(&link, &format!("bin/{file}")))
}

/// The release that the link leads to, if the user has that link.
pub fn current_release(pool: &Pool, processor: &str) -> Option<String> {
    let link = pool.in_my_home(|home| Ok(home.join(&name_for(CURRENT_HELPER, processor)))).ok()?;
    Some(release_of(link.read_link().ok()?.file_name()?.to_str()?).into())
}

/// A path that leads to this helper now, and to a later release's once the user has installed that.
pub fn current_helper(pool: &Pool) -> gpudibs_pool::Result<PathBuf> {
    let processor = own_processor();
    set_current_helper(pool, &helper_name(), &processor)?;
    pool.in_my_home(|home| Ok(home.join(&name_for(CURRENT_HELPER, &processor))))
}

/// The helper in one of its [roles](crate::roles).
pub fn helper_command(role: &str) -> io::Result<Command> {
    let mut command = Command::new(helper()?);
    command.arg(role);
    Ok(command)
}

/// The name that this helper has in a pool, which tells the release.
pub fn helper_name() -> String {
    release_of(&helper().unwrap_or_default().file_name().unwrap_or_default().to_string_lossy()).into()
}

fn find(program: Program, name: &str) -> io::Result<PathBuf> {
    let running = std::env::current_exe()?;
    if THIS_PROGRAM.get() == Some(&program) {
        // Two launchers may install the helper at once, and the second replaces the file with the same bytes. Linux
        // then marks the path of the first as deleted.
        return Ok(running
            .to_str()
            .and_then(|text| text.strip_suffix(" (deleted)"))
            .map_or(running.clone(), Into::into));
    }
    let folder = FOLDER.get().map(PathBuf::as_path).or(running.parent()).unwrap_or(Path::new("."));
    let found = Some(folder.join(name)).filter(|path| path.exists()).or_else(|| which::which(name).ok());
    found.ok_or_else(|| {
        io::Error::new(io::ErrorKind::NotFound, format!("{name} is neither beside gpudibs nor on the PATH"))
    })
}

pub fn find_bash() -> Option<PathBuf> {
    ["/bin/bash", "/usr/bin/bash"]
        .into_iter()
        .map(PathBuf::from)
        .find(|path| path.exists())
        .or_else(|| which::which("bash").ok())
}

//! Finds TPUs and the PJRT plugin. On a machine without a TPU, libtpu waits for the cloud's metadata
//! server, so it is looked for only on a TPU host or to compile for one.

use std::{
    env, fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, anyhow};

use super::{PjrtOptions, api::Plugin, flags};
use ft_config::BadConfig;

const VARIABLES: [&str; 2] = ["PJRT_LIBRARY_PATH", "TPU_LIBRARY_PATH"];
const BUS: &str = "/sys/bus/pci/devices";
const GOOGLE: &str = "0x1ae0";
/// Each chip's PCI id, and its name in `compile_topology`.
const CHIPS: [(&str, &str); 5] = [
    ("0x005e", "v4"),
    ("0x0062", "v5p"),
    ("0x0063", "v5e"),
    ("0x006f", "v6e"),
    ("0x0076", "tpu7x"),
];
const ABSENT: &str = "backend=pjrt needs a plugin. For TPUs, `pip install libtpu` and set TPU_LIBRARY_PATH to its \
    libtpu.so. For the CPU, `pip install xla-cpu-pjrt` and set PJRT_LIBRARY_PATH to its xla_cpu_pjrt.so";

/// The number of TPU chips on this host.
pub fn tpu_chips() -> usize {
    chips_on(Path::new(BUS)).len()
}

fn chips_on(bus: &Path) -> Vec<&'static str> {
    let chip = |device: fs::DirEntry| {
        let id = |file| fs::read_to_string(device.path().join(file)).unwrap_or_default();
        let (_, name) = CHIPS
            .into_iter()
            .find(|chip| chip.0 == id("device").trim())?;
        (id("vendor").trim() == GOOGLE).then_some(name)
    };
    let devices = fs::read_dir(bus).into_iter().flatten().flatten();
    devices.filter_map(chip).collect()
}

/// The TPU line of `ft doctor`. It does not load the plugin.
pub fn describe_host() -> String {
    let chips = tpu_chips();
    match locate(chips > 0) {
        Some((path, source)) => format!(
            "{chips} chips; the PJRT plugin is {}, {source}",
            path.display()
        ),
        None => format!("{chips} chips, and no PJRT plugin"),
    }
}

/// The plugin's path and how it was found: from an environment variable, or else, if `wants_libtpu`, among
/// the installed packages.
fn locate(wants_libtpu: bool) -> Option<(PathBuf, String)> {
    let named = VARIABLES.into_iter().find_map(|variable| {
        let path = env::var_os(variable).filter(|path| !path.is_empty())?;
        Some((path.into(), format!("which {variable} names")))
    });
    let installed = || wants_libtpu.then(|| libtpu_under(&prefixes()))?;
    named.or_else(|| Some((installed()?, "the libtpu that was found".into())))
}

/// A message on how to install a plugin, if none is found. `describes_tpu` says that a TPU is being
/// compiled for, so libtpu is looked for.
pub fn why_unavailable(describes_tpu: bool) -> Option<&'static str> {
    locate(tpu_chips() > 0 || describes_tpu)
        .is_none()
        .then_some(ABSENT)
}

/// Loads the plugin. libtpu is looked for if this host has a TPU, or if `described` names a chip to compile
/// for.
pub fn plugin(options: &PjrtOptions, described: Option<&str>) -> Result<&'static Plugin> {
    let own = chips_on(Path::new(BUS)).pop();
    let chip = described.or(own);
    let (path, source) = locate(chip.is_some()).ok_or_else(|| BadConfig::mark(anyhow!(ABSENT)))?;
    let variables = variables(options, chip, own.is_some(), |name| env::var(name).ok());
    Plugin::load(&path, &variables)
        .with_context(|| format!("cannot load the PJRT plugin {}, {source}", path.display()))
}

/// The environment variables to set before the plugin is loaded. `given` reads the current environment.
fn variables(
    options: &PjrtOptions,
    chip: Option<&str>,
    is_tpu_host: bool,
    given: impl Fn(&str) -> Option<String>,
) -> Vec<(&'static str, String)> {
    // XLA logs a line for each program that it partitions. JAX hides those lines in the same way.
    let level = given("TF_CPP_MIN_LOG_LEVEL").unwrap_or("1".into());
    let mut variables = vec![("TF_CPP_MIN_LOG_LEVEL", level)];
    if !is_tpu_host {
        variables.push(("TPU_SKIP_MDS_QUERY", "1".into()));
    }
    // If a flag is repeated libtpu takes the last value, so the user's flags come after the defaults.
    let flags = (chip.into_iter().flat_map(flags::defaults).map(String::from))
        .chain(options.libtpu_init_args.iter().cloned())
        .chain(given("LIBTPU_INIT_ARGS"));
    variables.push(("LIBTPU_INIT_ARGS", Vec::from_iter(flags).join(" ")));
    variables
}

/// The prefixes under which pip may have installed libtpu, the active environment first.
fn prefixes() -> Vec<PathBuf> {
    let active = ["VIRTUAL_ENV", "CONDA_PREFIX"]
        .into_iter()
        .filter_map(env::var_os)
        .map(PathBuf::from);
    let own = env::home_dir().map(|home| home.join(".local"));
    active
        .chain(own)
        .chain(["/usr/local", "/usr"].map(PathBuf::from))
        .collect()
}

fn libtpu_under(prefixes: &[PathBuf]) -> Option<PathBuf> {
    prefixes.iter().find_map(|prefix| {
        let prefix = glob::Pattern::escape(prefix.to_str()?);
        let places = ["lib/python3*/*-packages/libtpu", "lib"].into_iter();
        places
            .filter_map(|place| glob::glob(&format!("{prefix}/{place}/libtpu.so")).ok())
            .flatten()
            .flatten()
            .next()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn write(path: PathBuf, text: &str) {
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }

    #[test]
    fn only_googles_accelerators_make_a_tpu_host() {
        let bus = tempfile::tempdir().unwrap();
        // The second device is the network card that every Google Cloud machine has.
        let devices = [
            (GOOGLE, "0x0063"),
            (GOOGLE, "0x0042"),
            ("0x10de", "0x0063"),
            (GOOGLE, "0x0063"),
        ];
        for (slot, (vendor, device)) in devices.into_iter().enumerate() {
            write(
                bus.path().join(format!("{slot}/vendor")),
                &format!("{vendor}\n"),
            );
            write(
                bus.path().join(format!("{slot}/device")),
                &format!("{device}\n"),
            );
        }
        assert_eq!(chips_on(bus.path()), ["v5e"; 2]);
        assert_eq!(chips_on(&bus.path().join("absent")).len(), 0);
    }

    #[test]
    fn libtpu_is_found_in_the_nearest_environment_that_has_it() {
        let root = tempfile::tempdir().unwrap();
        let prefixes = ["empty", "a [venv]", "system"].map(|name| root.path().join(name));
        let library = prefixes[1].join("lib/python3.12/site-packages/libtpu/libtpu.so");
        write(library.clone(), "");
        write(prefixes[2].join("lib/libtpu.so"), "");
        assert_eq!(libtpu_under(&prefixes), Some(library));
        assert_eq!(libtpu_under(&prefixes[..1]), None);
    }

    #[test]
    fn the_users_flags_come_last_and_only_a_tpu_host_asks_for_metadata() {
        let options = PjrtOptions {
            libtpu_init_args: vec!["--a=true".into(), "--b=true".into()],
            cache: None,
        };
        let given = |name: &str| (name == "LIBTPU_INIT_ARGS").then(|| "--a=false".to_owned());
        let skip = ("TPU_SKIP_MDS_QUERY", "1".to_owned());
        let on_tpu = variables(&options, Some("tpu7x"), true, given);
        let flags = "--xla_tpu_use_enhanced_launch_barrier=true --a=true --b=true --a=false";
        assert_eq!(on_tpu[1..], [("LIBTPU_INIT_ARGS", flags.into())]);
        // A program that is compiled ahead of time must have the run's flags.
        let ahead = variables(&options, Some("tpu7x"), false, given);
        assert_eq!(ahead, [on_tpu[0].clone(), skip, on_tpu[1].clone()]);
    }
}

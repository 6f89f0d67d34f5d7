//! Writes to sysfs attributes. Each is one whole command, which has taken effect or failed when it returns.

use std::path::Path;

use rustix::io::{Errno, Result};

use super::action::{Action, Control};
use super::{Node, describe};
use crate::machine::Machine;
use crate::pci::{self, Part};
use crate::state::{GpuState, State};
use crate::{processes, vgpu};

impl Machine {
    /// Writes to the attribute at `path`, which is relative to `/sys` and has no links in it.
    ///
    /// The inner error is the kernel's answer, and the outer one a failure of the simulator.
    pub fn write_sysfs(&self, path: &Path, text: &str) -> anyhow::Result<Result<()>> {
        // This keeps a new NVML session from starting until the outcome is stored.
        let no_sessions = self.exclude_sessions()?;
        self.update(|state| {
            let running = processes::list(self.kernel())?;
            let held_by_drm = state.conditions.drm_modeset && state.driver_release() < vec![580, 105];
            let held = |gpu: &GpuState| {
                held_by_drm || no_sessions.is_none() || running.iter().any(|process| process.context.is_on(gpu, None))
            };
            state.changes += 1;
            Ok(write(state, path, text, held))
        })?
    }
}

fn write(state: &mut State, path: &Path, text: &str, held: impl Fn(&GpuState) -> bool) -> Result<()> {
    let tree = describe(state);
    let Some(Node::File { control: Some(Control(action)), .. }) = tree.get(path) else { return Err(Errno::NODEV) };
    act(&mut state.gpus, action, text.strip_suffix('\n').unwrap_or(text), held)?;
    pci::update_vfio(state);
    Ok(())
}

fn act(gpus: &mut [GpuState], action: &Action, text: &str, held: impl Fn(&GpuState) -> bool) -> Result<()> {
    let number = || text.parse::<u32>().map_err(|_| Errno::INVAL);
    match *action {
        Action::Bind(driver) => {
            let (gpu, part) = find(gpus, text)?;
            pci::bind(gpu, part, driver)?;
        }
        Action::Unbind(driver) => {
            let (gpu, part) = find(gpus, text)?;
            pci::unbind(gpu, part, driver, held(gpu))?;
        }
        Action::Probe => {
            let (gpu, part) = find(gpus, text)?;
            pci::probe(gpu, part);
        }
        Action::Override(gpu, part) => {
            let name = text.split(['\n', '\0']).next().filter(|name| !name.is_empty());
            part.edit(&mut gpus[gpu], |binding| binding.driver_override = name.map(String::from));
        }
        Action::Functions(gpu) => pci::set_functions(&mut gpus[gpu], number()?)?,
        Action::Create { gpu, parent, id } => {
            let uuid = Some(parse_uuid(text)?);
            if gpus.iter().flat_map(|gpu| &gpu.vgpus).any(|other| other.uuid == uuid) {
                return Err(Errno::EXIST);
            }
            vgpu::create(&mut gpus[gpu], parent, id, uuid)?;
        }
        Action::Remove(gpu, ref uuid) => {
            if number()? != 0 {
                gpus[gpu].vgpus.retain(|made| made.uuid.as_ref() != Some(uuid));
            }
        }
        Action::CurrentType(gpu, function) => match number()? {
            0 => gpus[gpu].vgpus.retain(|made| made.function != Some(function)),
            id => vgpu::create(&mut gpus[gpu], Some(function), id, None)?,
        },
    }
    Ok(())
}

/// The kernel compares addresses as text, so NVML's spelling of one finds nothing.
fn find<'a>(gpus: &'a mut [GpuState], address: &str) -> Result<(&'a mut GpuState, Part)> {
    let found = gpus.iter_mut().find_map(|gpu| {
        let part = Part::all(gpu).find(|part| part.address(gpu) == address)?;
        Some((gpu, part))
    });
    found.ok_or(Errno::NODEV)
}

/// The kernel reads either case, and names the device in lower case.
fn parse_uuid(text: &str) -> Result<String> {
    let shaped = text.split('-').map(str::len).eq([8, 4, 4, 4, 12]);
    let valid = shaped && text.chars().all(|digit| digit == '-' || digit.is_ascii_hexdigit());
    if valid { Ok(text.to_ascii_lowercase()) } else { Err(Errno::INVAL) }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Spec, Virtualization};

    const UUID: &str = "0a1b2c3d-0000-4000-8000-00000000000f";

    fn host(gpus: &str) -> State {
        State::new(&Spec { virtualization: Virtualization::Host, ..Spec::parse("n", gpus).unwrap() })
    }

    fn put(state: &mut State, path: &str, text: &str) -> Result<()> {
        write(state, &Path::new("devices/pci0000:00").join(path), text, |_| false)
    }

    #[test]
    fn an_mdev_needs_a_new_uuid_and_goes_with_its_numbers() {
        let mut state = host("t4");
        let create = "0000:00:06.0/mdev_supported_types/nvidia-232/create";
        let remove = format!("0000:00:06.0/{UUID}/remove");
        assert_eq!(put(&mut state, create, "4q"), Err(Errno::INVAL));
        put(&mut state, create, &UUID.to_uppercase()).unwrap();
        assert_eq!(put(&mut state, create, &format!("{UUID}\n")), Err(Errno::EXIST));
        put(&mut state, &remove, "0").unwrap();
        assert_eq!(state.vfio.groups.len(), 1);
        put(&mut state, &remove, "1\n").unwrap();
        assert_eq!(put(&mut state, &remove, "1"), Err(Errno::NODEV));
        assert_eq!(state, host("t4"));
    }

    #[test]
    fn a_function_changes_type_only_through_zero() {
        let mut state = host("l4");
        let outcomes =
            ["232", "913", "921", "0\n", "915"].map(|id| put(&mut state, "0000:00:06.4/nvidia/current_vgpu_type", id));
        assert_eq!(outcomes, [Err(Errno::INVAL), Ok(()), Err(Errno::INVAL), Ok(()), Ok(())]);
    }

    #[test]
    fn a_newline_clears_an_override_and_a_reboot_undoes_everything() {
        let mut state = host("a10g");
        let mut untouched = state.clone();
        for (text, kept) in [("vfio-pci\n", Some("vfio-pci")), ("\n", None), ("vfio-pci", Some("vfio-pci"))] {
            put(&mut state, "0000:00:06.1/driver_override", text).unwrap();
            assert_eq!(state.gpus[0].audio.as_ref().unwrap().driver_override.as_deref(), kept);
        }
        put(&mut state, "0000:00:06.5/mdev_supported_types/nvidia-593/create", UUID).unwrap();
        state.reboot();
        untouched.reboot();
        assert_eq!(state, untouched);
    }
}

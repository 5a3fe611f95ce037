name: fencekernel
description: Inspect or detonate an agent skill, fail at a severity, and leave a SARIF file.
inputs:
  path:
    description: A skill's folder, or any other target. To inspect, it may hold many skills.
    default: .
  mode:
    description: inspect, which runs nothing, or detonate, which needs sudo and AppArmor.
    default: inspect
  fail-on:
    description: The lowest severity that fails the job. An incomplete detonation fails it too.
    default: high
  with:
    description: A venv or node_modules to lend to a detonation.
    default: ""
  sarif-file:
    description: Where to write the SARIF.
    default: fencekernel.sarif
outputs:
  sarif-file:
    description: The SARIF file. It is written even when the job fails at a severity.
    value: ${{ inputs.sarif-file }}
runs:
  using: composite
  steps:
    - name: Install fencekernel
      shell: bash
      run: |
        if ! command -v fencekernel; then
          sudo apt-get update -q
          sudo apt-get install -qy apparmor auditd libseccomp2 python3-venv
          # Under /opt, since a detonation analyses as `nobody`, who cannot read the runner's home.
          sudo /usr/bin/python3 -m venv /opt/fencekernel-action
          sudo /opt/fencekernel-action/bin/pip install -q "$GITHUB_ACTION_PATH"
          sudo ln -s /opt/fencekernel-action/bin/fencekernel /usr/local/bin/
        fi
    - name: Check the skill
      shell: bash
      # As variables, so that no input is read as shell code.
      env:
        TARGET: ${{ inputs.path }}
        MODE: ${{ inputs.mode }}
        FAIL_ON: ${{ inputs.fail-on }}
        LENT: ${{ inputs.with }}
        SARIF: ${{ inputs.sarif-file }}
      run: |
        case $MODE in
          inspect) check=(fencekernel inspect) ;;
          detonate) check=(sudo "$(command -v fencekernel)" detonate ${LENT:+--with "$LENT"}) ;;
          *) echo "mode must be inspect or detonate" >&2; exit 2 ;;
        esac
        # A pull request could make either path a link to the runner's own files.
        if [[ -e $TARGET && $TARGET != /* && $(realpath -- "$TARGET")/ != "$(pwd -P)"/* ]]; then
          echo "path leads outside the workspace; if that is meant, give it in full" >&2; exit 2
        fi
        rm -f -- "$SARIF"
        "${check[@]}" --format sarif --fail-on "$FAIL_ON" -- "$TARGET" > "$SARIF"

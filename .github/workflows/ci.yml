name: ci

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 2 * * *"

permissions:
  contents: read
  actions: read

jobs:
  test:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: bash .ci/run

  plan:
    # Code from a fork never reaches the self-hosted machines.
    if: github.event_name != 'pull_request' || github.event.pull_request.head.repo.full_name == github.repository
    runs-on: ubuntu-latest
    outputs:
      matrix: ${{ steps.plan.outputs.matrix }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - id: plan
        run: |
          pip install typer && pip install --no-deps .
          matrix=$(trueup matrix --github)
          echo "matrix=$matrix" >> "$GITHUB_OUTPUT"

  machine:
    needs: plan
    strategy:
      fail-fast: false
      matrix: ${{ fromJSON(needs.plan.outputs.matrix) }}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 180
    env:
      MACHINE: ${{ matrix.machine }}
      SHARD: ${{ matrix.shard }}/${{ matrix.shards }}
      PROFILE: ${{ github.event_name == 'schedule' && 'full' || 'quick' }}
    steps:
      - uses: actions/checkout@v4
      - run: pipx run tox -e "$MACHINE" -- --shard "$SHARD" --profile "$PROFILE"
      - if: always()
        uses: actions/upload-artifact@v4
        with:
          name: run-${{ matrix.machine }}-${{ matrix.shard }}
          path: trueup-results/${{ matrix.machine }}

  gate:
    needs: machine
    if: always() && needs.machine.result != 'skipped'
    runs-on: ubuntu-latest
    env:
      GH_TOKEN: ${{ github.token }}
      # The baseline has the same profile: the nightly run, or the last push to main.
      BASELINE_EVENT: ${{ github.event_name == 'schedule' && 'schedule' || 'push' }}
      MACHINES: ${{ needs.machine.result }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: pip install typer rich jinja2 numpy && pip install --no-deps .
      - uses: actions/download-artifact@v4
        with:
          pattern: run-*
          path: runs
      - name: Compare with the last good run
        run: |
          baseline=()
          last=$(gh run list --workflow ci.yml --branch main --event "$BASELINE_EVENT" --status success \
            --limit 1 --json databaseId --jq '.[].databaseId')
          if [ -n "$last" ]; then
            gh run download "$last" --name report --dir baseline
            baseline=(--baseline baseline)
          fi
          status=0
          trueup report runs/* "${baseline[@]}" --out report || status=$?
          cat report/report.md >> "$GITHUB_STEP_SUMMARY"
          [ "$MACHINES" = success ] || exit 1
          exit "$status"
      - if: always()
        uses: actions/upload-artifact@v4
        with:
          name: report
          path: report
